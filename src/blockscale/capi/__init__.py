"""The C header, and the build of its shared library from the same kernels."""
