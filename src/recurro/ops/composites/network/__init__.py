"""The usual layers of a network, and the transforms of a signal."""
