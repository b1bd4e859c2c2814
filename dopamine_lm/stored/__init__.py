"""Opens a stored run's policy, to load, evaluate, export or collect with it. Its configuration must be in force."""
