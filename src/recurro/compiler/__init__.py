"""Joins the front ends, passes and engines: the pipeline, variants, saved code and segments."""
