"""Small helpers that know nothing of Q-learning."""
