"""Compiled encoders and decoders for the GGUF block formats.

llama.cpp's sums are sequential, so a block's values cannot share a vector. Instead each lane holds a
different row, and the code reads like the scalar reference. The lanes' blocks travel together as a
tile (tile.py). A family of formats supplies its codec (family.py); encode.py and decode.py drive them.
"""
