"""Environments, and the adapter that steps them in lanes. No TensorFlow here."""
