"""The Runner, and the loop that collects, learns, evaluates and saves."""
