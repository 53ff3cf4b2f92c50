"""Convolutions as products of matrices that exist only tile by tile, in shared memory."""
