"""What the builders of loops share: counters, lists that grow, and sizes that vary."""
