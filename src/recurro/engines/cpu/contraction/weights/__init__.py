"""Lays out a product's weights as its tiles read them, or finds them where they lie."""
