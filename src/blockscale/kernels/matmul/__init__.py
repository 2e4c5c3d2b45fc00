"""The tiled matrix product: a planner (plan.py), packing (pack.py) and one kernel body (kernel.py).

record.py lists the numbers that the body runs on. A mode only decides which of them are constants.
"""
