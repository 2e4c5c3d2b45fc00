"""The Triton kernels: twins of the microscaling kernels, and those of calibration.

None of this has run on a GPU. It is tested in Triton's interpreter, and compiled for five targets.
"""
