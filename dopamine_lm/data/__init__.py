"""Reads prompts and logged episodes."""
