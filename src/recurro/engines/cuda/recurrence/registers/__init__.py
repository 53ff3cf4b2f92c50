"""Runs a recurrence that needs no weights on the chip as a register scan, whose state stays in registers."""
