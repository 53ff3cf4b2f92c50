"""Model builders, oracles and comparisons that the tests share."""
