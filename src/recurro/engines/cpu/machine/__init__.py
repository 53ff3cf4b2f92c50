"""What the CPU engine knows of the machine that it writes code for."""
