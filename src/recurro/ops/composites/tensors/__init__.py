"""The ops that make, reshape, index, order, reduce and multiply tensors."""
