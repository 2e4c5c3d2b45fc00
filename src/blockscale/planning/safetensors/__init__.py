"""Plans for a checkpoint folder in compressed-tensors' schemes."""
