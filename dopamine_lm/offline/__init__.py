"""Learning from logged episodes: their files, and how they fill replay."""
