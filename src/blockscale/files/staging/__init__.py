"""Output that appears only when it is complete, and work that a repeated command takes up again."""
