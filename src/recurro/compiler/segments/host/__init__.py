"""The segments in which Python runs a node: control flow, sequences and the fallback."""
