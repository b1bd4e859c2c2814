"""Calls the user's reward functions, and records what they depend on."""
