"""recurro compiles recurrent neural networks into native code for CPUs and NVIDIA GPUs."""
