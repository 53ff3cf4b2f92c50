"""Reads a graph of Dynamo's into a flow, whose calls depend on each other only through their operands."""
