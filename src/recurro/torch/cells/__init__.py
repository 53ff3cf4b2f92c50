"""The ways in which a `Recurrent` runs its cell: on kernels, packed, under torch.compile, or as a loop."""
