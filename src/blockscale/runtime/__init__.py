"""Run a model: generation, evaluation and activation statistics."""
