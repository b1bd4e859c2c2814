"""Tuning a language model by token-level Q-learning."""
