"""All that recurro asks of the GPU's driver and of cuBLASLt."""
