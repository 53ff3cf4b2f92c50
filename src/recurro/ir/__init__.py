"""The intermediate representation: dtypes, symbolic dims, graphs and signatures."""
