"""The gin names and the agent protocol of Dopamine, translated at the edge."""
