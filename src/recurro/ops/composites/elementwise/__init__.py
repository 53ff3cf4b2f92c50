"""The ops that compute each element from the elements at the same place."""
