"""The vector type, instruction sets, threads and the compile cache."""
