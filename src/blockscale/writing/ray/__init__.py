"""An executor that spreads work over a Ray cluster."""
