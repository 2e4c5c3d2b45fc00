"""The compiled kernels as a back end.

A traced model is recorded once for each number of tokens, as kernel launches between fixed buffers.
That pass then runs as often as needed, without Python.
"""
