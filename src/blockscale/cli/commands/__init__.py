"""A module per command, imported when it is called."""
