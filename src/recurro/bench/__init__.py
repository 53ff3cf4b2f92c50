"""Checks a model's answers, and races it against other runtimes."""
