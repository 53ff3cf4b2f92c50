"""What the benchmark commands share: their options, their tables, their pages and the GPU's timer."""
