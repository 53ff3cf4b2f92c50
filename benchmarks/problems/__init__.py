"""The layers, networks and real models that the benchmarks run, with their inputs and right answers."""
