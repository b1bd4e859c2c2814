"""Worker processes and Ray actors, which step environments and call reward functions for a run."""
