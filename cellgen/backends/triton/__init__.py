"""Prints a cell's programs as Triton kernels."""

from .module import render
from .summary import describe

__all__ = ["describe", "render"]
