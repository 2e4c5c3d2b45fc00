"""Parse arguments, call one function, show progress and results."""
