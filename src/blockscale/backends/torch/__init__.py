"""Eager torch as a back end, in float32, on any device that torch has. It has never run on a GPU.

Nothing here needs CUDA, or float64 on the device.
"""
