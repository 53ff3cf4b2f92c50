"""The recurrent layers, each of which is one scan."""
