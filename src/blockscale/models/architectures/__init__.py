"""A module per architecture. They are found by listing this package, so adding one is adding a file."""
