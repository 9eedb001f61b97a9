"""The cell language: tracing a Python function into a graph."""
