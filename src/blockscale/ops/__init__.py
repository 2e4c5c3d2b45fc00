"""The public array functions: check arguments, adapt NumPy or torch, call a kernel."""
