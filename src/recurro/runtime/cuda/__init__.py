"""Runs generated kernels on an NVIDIA GPU, through the driver and nothing else."""
