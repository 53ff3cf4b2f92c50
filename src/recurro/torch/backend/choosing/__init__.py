"""Chooses the calls of a flow that become loops."""
