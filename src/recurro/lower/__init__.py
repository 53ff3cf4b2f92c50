"""From primitives to kernels, for every engine that generates code."""
