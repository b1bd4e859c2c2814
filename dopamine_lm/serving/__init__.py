"""A policy for other programs: the HTTP server, its client, and the SavedModel."""
