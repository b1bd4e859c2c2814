"""Control, text games and writing. Only this package knows which kind a run is."""
