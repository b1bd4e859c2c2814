"""Learning from logs: data sets, their losses, and collecting them."""
