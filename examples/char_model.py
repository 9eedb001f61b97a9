"""A character model: a LayerNorm LSTM learns to predict the next character of a text, and then writes some."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from corpus import Vocabulary, read_text
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from training import parser_for, positive, train

from cellgen.specs import ln_lstm

WINDOW, STREAMS = 100, 32


class CharModel(nn.Module):
    def __init__(self, characters: int, hidden: int, backend: str) -> None:
        super().__init__()
        self.embed = nn.Embedding(characters, 64)
        self.rnn = ln_lstm(64, hidden, backend=backend)
        self.predict = nn.Linear(hidden, characters)

    def loss(self, window: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        """`window` is `[T + 1, B]`: each row is predicted from those before it."""
        out, state = self.rnn(self.embed(window[:-1]), state)
        return cross_entropy(self.predict(out).flatten(0, 1), window[1:].flatten()), state

    def sample(self, first: Tensor, count: int, temperature: float = 0.7) -> list[int]:
        written, state = [first], None
        for _ in range(count):
            y, state = self.rnn.step(self.embed(written[-1]), state)
            written.append(torch.multinomial(torch.softmax(self.predict(y) / temperature, -1), 1)[0])
        return torch.cat(written).tolist()


def main(arguments: Sequence[str] | None = None) -> dict[str, float]:
    parser = parser_for(__doc__, "a UTF-8 text file", steps=400)
    parser.add_argument("--limit", type=positive, help="read only this many characters")
    options = parser.parse_args(arguments)
    text = read_text(options.file)[: options.limit]
    if len(text) < 20:
        raise SystemExit(f"{options.file or 'the text'} has {len(text)} characters, too few to learn from")
    cut = len(text) - min(len(text) // 10, 20_000)
    vocabulary = Vocabulary(text[:cut])
    seen, held_out = (vocabulary.encode(part).to(options.device) for part in (text[:cut], text[cut:]))
    torch.manual_seed(0)
    model = CharModel(len(vocabulary), options.hidden, options.backend).to(options.device)

    # The text is cut into streams that are read side by side, and the state carries over from window to window.
    count = max(1, min(STREAMS, cut // WINDOW))
    streams = seen[: cut - cut % count].view(count, -1).T
    carried = None

    def loss_at(start: int) -> Tensor:
        nonlocal carried
        loss, state = model.loss(streams[start : start + WINDOW + 1], carried if start else None)
        carried = tuple(part.detach() for part in state)
        return loss

    train("characters", model, loss_at, itertools.cycle(range(0, len(streams) - 1, WINDOW)), options.steps)
    with torch.no_grad():
        bits = model.loss(held_out[:, None])[0].item() / math.log(2)
        counts = torch.bincount(seen, minlength=len(vocabulary)) + 1
        baseline = -torch.log2(counts / counts.sum())[held_out[1:]].mean().item()
        print("".join(vocabulary.strings[number] for number in model.sample(seen[:1], 200)))
    print(f"held out: {bits:.2f} bits per character; character frequencies alone give {baseline:.2f}")
    return {"bits": bits, "baseline": baseline}


if __name__ == "__main__":
    main()
