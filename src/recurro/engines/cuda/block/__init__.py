"""Makes one kernel of a loop over independent items, in which a block runs all the steps of an item."""
