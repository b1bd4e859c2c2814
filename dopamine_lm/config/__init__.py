"""Gin configuration: reading files, binding and checking values, and what took effect."""
