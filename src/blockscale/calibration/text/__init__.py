"""The tokens to calibrate on."""
