"""Chooses actions: the policy, exploration, episode memory and token sampling."""
