"""The run folder: checkpoints, metrics and TensorBoard."""
