"""A model in memory: sessions, sampling and generation."""
