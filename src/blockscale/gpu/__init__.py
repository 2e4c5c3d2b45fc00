"""Triton twins of the microscaling kernels, for CUDA and ROCm tensors.

The AMD and Blackwell targets have never run: they are compiled, and tested in Triton's interpreter.
"""
