"""A module per command, imported when it is called."""

COMPLETION_VARIABLE = "_BLOCKSCALE_COMPLETE"
