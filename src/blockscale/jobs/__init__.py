"""What the commands do: one request in, one result out."""
