"""The forward pass that running, evaluation and calibration share.

A network (network.py) describes a model in terms of layers (layers.py). Nothing is computed as it does
so: the layers record kernel steps in a Graph, which then runs them as often as needed, without Python.
"""
