"""Records and runs one loop."""
