"""A calibrated run as an HTML page."""
