"""Agents that read: their memory, their cache of encoded texts, their stores and their encoders."""
