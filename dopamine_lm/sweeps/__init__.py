"""Trains a grid of runs, locally or on Ray. Only the subprocesses that `worker` starts import TensorFlow."""
