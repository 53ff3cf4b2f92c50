"""Finds or compiles the passes of trainable layers."""
