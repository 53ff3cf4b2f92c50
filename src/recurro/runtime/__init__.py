"""What compiled code needs in order to run: loaders, buffers, threads and devices."""
