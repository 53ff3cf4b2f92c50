"""The CPU engine's records of machines: their instruction sets, their levels and their costs."""
