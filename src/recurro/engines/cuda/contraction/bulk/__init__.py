"""Products whose factors lie in the order of their tiles, and come to tensor cores by bulk copies."""
