"""Translates Dopamine's gin names, and its agents' default settings, into ours as a configuration is read."""
