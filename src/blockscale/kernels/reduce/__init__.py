"""Reductions and the operations built on them, wide inside and rounded once.

An operation (operations.py) is up to two passes over a slice, then a result or a map of the slice.
The rare slices on which those passes overflow or cancel are passed over again, slowly (rescues.py).
A walk (walks.py, scans.py) goes over memory, with lanes along the slice or across neighbouring slices.
geometry.py chooses the walk for an array's strides, passes.py runs passes on it, and kernel.py joins them.
"""
