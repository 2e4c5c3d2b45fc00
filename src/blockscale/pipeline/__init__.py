"""Modules of the first release that have moved. Its pickles, and its users' imports, still name them."""
