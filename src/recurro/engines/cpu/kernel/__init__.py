"""What every CPU kernel is made of, and the kernel of a map."""
