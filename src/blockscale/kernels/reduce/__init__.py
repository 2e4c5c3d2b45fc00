"""Reductions and the operations built on them, wide inside and rounded once.

An operation (operations.py) is up to two passes over a slice, then a result or a map of the slice.
A walk (walks.py) takes it over memory, with lanes along the slice or across neighbouring slices.
geometry.py chooses the walk for an array's strides, and kernel.py puts the two together.
"""
