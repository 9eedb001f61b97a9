"""Loops as people write them: finds the inputs, states, outputs and batch of a body, and hands them to `scan/`."""
