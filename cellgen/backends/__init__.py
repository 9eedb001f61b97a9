"""Printers from the intermediate representations to torch, C and Triton source."""
