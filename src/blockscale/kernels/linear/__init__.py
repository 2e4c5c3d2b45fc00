"""x @ Wᵀ for a block-quantized W, with integer dot products against 8-bit activations.

W is packed once into the codecs' tiles (matrix.py), which are no larger than its blocks. The kernel
(kernel.py) needs nothing of a format but its decode step.
"""
