"""Finds the loops that an exporter or a tracer has unrolled, so that each can become a scan."""
