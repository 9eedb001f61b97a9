"""Real input for the examples: your own files, or else text and syntax trees from Python's standard library."""

from __future__ import annotations

import ast
import itertools
import random
import sysconfig
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple, TypeVar

import conllu
import torch
from conllu.exceptions import ParseException
from torch import Tensor

from cellgen import Forest

T = TypeVar("T")


class Word(NamedTuple):
    form: str
    tag: str
    head: int  # 1-based, and 0 for the root
    relation: str


Sentence = list[Word]


def read_text(path: Path | None) -> str:
    """The file, or else Python's language reference."""
    if path is None:
        return "\n".join(topics.values())
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as cause:
        raise SystemExit(f"cannot read {path} as UTF-8 text: {cause}") from None


def read_sentences(path: Path | None, limit: int | None = None) -> list[Sentence]:
    """A CoNLL-U file's sentences, or else statements of the standard library."""
    if path is None:
        return list(itertools.islice(_statements(), limit or 1500))
    try:
        parsed = conllu.parse(read_text(path))[:limit]
    except ParseException as cause:
        raise SystemExit(f"{path} is not CoNLL-U: {cause}") from None
    sentences = []
    for number, tokens in enumerate(parsed, 1):
        words = [token for token in tokens if isinstance(token["id"], int)]  # rows such as 3-4 and 5.1 are not words
        if [word["id"] for word in words] != list(range(1, len(words) + 1)):
            raise SystemExit(f"{path}: sentence {number} does not number its words 1, 2, 3. Is a blank line missing?")
        if any(word.get("head") is None or "deprel" not in word for word in words):
            raise SystemExit(f"{path}: sentence {number} has a word with no HEAD or DEPREL column")
        sentences.append([Word(word["form"], word["upos"], word["head"], word["deprel"]) for word in words])
        try:
            Forest.from_heads([[word.head for word in sentences[-1]]])
        except ValueError as cause:
            raise SystemExit(f"{path}: sentence {number} is not a tree: {cause}") from None
    return [sentence for sentence in sentences if sentence]


def split(items: Sequence[T]) -> tuple[list[T], list[T]]:
    """Four fifths to train on and a fifth held out, the same on every run."""
    if len(items) < 5:
        raise SystemExit(f"there are {len(items)} examples in the input, too few to hold a fifth out")
    shuffled = random.Random(0).sample(items, len(items))
    return shuffled[len(items) // 5 :], shuffled[: len(items) // 5]


class Vocabulary:
    """Numbers for the strings that were seen at least `least` times. Every other string is 0."""

    def __init__(self, strings: Iterable[str], least: int = 1) -> None:
        self.strings = ["", *sorted(string for string, count in Counter(strings).items() if count >= least)]
        self._numbers = {string: number for number, string in enumerate(self.strings)}

    def __len__(self) -> int:
        return len(self.strings)

    def encode(self, strings: Iterable[str]) -> Tensor:
        return torch.tensor([self._numbers.get(string, 0) for string in strings], dtype=torch.long)


def most_frequent_accuracy(seen: Sequence[tuple[str, str]], held_out: Sequence[tuple[str, str]]) -> float:
    """Of pairs `(key, label)`: the share that is right if each key gets its most frequent label."""
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for key, label in seen:
        counts[key][label] += 1
    overall = Counter(label for _, label in seen)
    return sum(counts.get(key, overall).most_common(1)[0][0] == label for key, label in held_out) / len(held_out)


def _statements() -> Iterator[Sentence]:
    """A node's form is its type, its tag is its parent's type, and its relation is the parent's field that holds it."""
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        for statement in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(statement, ast.stmt):
                sentence: Sentence = []
                _add_node(sentence, statement, 0, "root")
                if 8 <= len(sentence) <= 40:
                    yield sentence


def _add_node(sentence: Sentence, node: ast.AST, head: int, relation: str) -> None:
    sentence.append(Word(type(node).__name__, sentence[head - 1].form if head else "root", head, relation))
    number = len(sentence)
    for field, value in ast.iter_fields(node):
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST) and not isinstance(child, ast.expr_context):
                _add_node(sentence, child, number, field)
