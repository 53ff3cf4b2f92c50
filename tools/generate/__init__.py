"""Writes everything that follows from the op specs and the FlatBuffers schemas."""
