"""A grid of runs, in local processes or on Ray. Only `worker` imports TensorFlow."""
