"""The mix of types that meets a size target."""
