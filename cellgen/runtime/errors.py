"""The errors of cellgen's own."""

from __future__ import annotations


class BackendError(RuntimeError):
    """A back end or schedule that was asked for by name cannot run here."""


class CellError(Exception):
    """A mistake in a cell. `file`, `line` and `source` give the user's line, where one is known."""

    def __init__(self, message: str, file: str | None = None, line: int | None = None, source: str | None = None):
        super().__init__(message, file, line, source)
        self.message, self.file, self.line, self.source = message, file, line, source

    def __str__(self) -> str:
        if self.file is None:
            return self.message
        return f'{self.message}\n  File "{self.file}", line {self.line}\n    {self.source or ""}'.rstrip()
