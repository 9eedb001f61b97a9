"""The error for a mistake in a cell. The runtime holds it, since an emitted package raises it too."""

from .runtime.errors import CellError

__all__ = ["CellError"]
