"""Identifiers for generated code, made from the user's names."""

from __future__ import annotations

import re
from collections import Counter


class Namer:
    """Gives out names that end in `_<number>`, which no keyword or name of the generator's own does."""

    def __init__(self) -> None:
        self._uses: Counter[str] = Counter()

    def __call__(self, hint: str) -> str:
        stem = re.sub(r"[^A-Za-z0-9]+", "_", hint).strip("_").lower()[:40]
        stem = stem if stem[:1].isalpha() else f"v{stem}"
        self._uses[stem] += 1
        return f"{stem}_{self._uses[stem] - 1}"
