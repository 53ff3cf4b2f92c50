"""Contractions on a matrix unit, such as AMX, whose registers hold tiles of 16 rows."""
