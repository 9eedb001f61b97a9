"""Skeletons of the generated files."""
