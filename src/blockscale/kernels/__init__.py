"""Compiled encode, decode, reduce and matmul."""
