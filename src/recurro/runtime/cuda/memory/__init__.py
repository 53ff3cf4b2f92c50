"""Arrays on a GPU, and the memory that they hold."""
