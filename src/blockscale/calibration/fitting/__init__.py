"""Fold, measure and round, a sublayer at a time."""
