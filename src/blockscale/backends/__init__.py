"""The implementations of the Ops protocol that compute."""
