"""Carry a plan out, slab by slab."""
