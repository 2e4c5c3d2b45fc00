"""x @ Wᵀ for a weight that is packed once: integer dot products for block formats, float32 for the rest.

W is kept as bands of rows (matrix.py), in the codecs' tiles, which are no larger than its blocks. The
product (band.py, product.py) needs nothing of a format but its decode step.
"""
