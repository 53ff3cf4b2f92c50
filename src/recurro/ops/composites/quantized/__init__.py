"""The ops on small integers that stand for floats."""
