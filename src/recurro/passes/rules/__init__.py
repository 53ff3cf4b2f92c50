"""The passes that are sets of rewrite rules, and the driver that applies them."""
