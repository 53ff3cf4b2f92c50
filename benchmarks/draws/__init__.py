"""The random uses of recurro that the sweep races, and the contestants of each."""
