"""Triton twins of the microscaling kernels, for CUDA and ROCm tensors.

None of this has run on a GPU. It is tested in Triton's interpreter, and compiled for five targets.
"""
