"""Joins the kernels into one native call, with its entry from Python and its threads."""
