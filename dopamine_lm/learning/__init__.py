"""The learner, and the losses, optimizers and hooks that it runs."""
