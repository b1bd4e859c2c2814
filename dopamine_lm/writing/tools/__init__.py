"""Tools and environments as TRL takes them: the model calls Python functions until it answers."""
