"""Agents that write: language models that learn from a reward, in one turn or in many."""
