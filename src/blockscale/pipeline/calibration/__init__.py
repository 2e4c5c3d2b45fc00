"""Calibrated quantization: better codes and a better mix of types, in ordinary files."""
