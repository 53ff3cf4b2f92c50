"""Writes LLVM IR: instructions, indexes, conversions and the elementary functions."""
