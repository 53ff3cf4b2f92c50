"""One spec for each op: primitives with their meaning, and composites that expand into them."""
