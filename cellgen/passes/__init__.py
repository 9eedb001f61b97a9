"""Transformations from a traced graph to a scheduled program."""
