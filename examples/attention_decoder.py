"""An encoder and a decoder with attention learn to spell the words of a text backwards.

The decoder's next input depends on what it has just attended to, so it runs one `step` at a time.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

import torch
from corpus import Vocabulary, read_text, split
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from training import in_batches, parser_for, shuffled_batches, train

from cellgen.specs import ln_lstm

END = "$"
PADDING = -100  # what cross_entropy ignores


class Speller(nn.Module):
    def __init__(self, letters: Vocabulary, hidden: int, backend: str) -> None:
        super().__init__()
        self.letters, self.embed = letters, nn.Embedding(len(letters), 32)
        self.encoder = ln_lstm(32, hidden, bidirectional=True, backend=backend)
        self.decoder = ln_lstm(32 + 2 * hidden, hidden, backend=backend)
        self.key = nn.Linear(2 * hidden, hidden)
        self.predict = nn.Linear(3 * hidden, len(letters))

    def forward(self, words: Sequence[str], truth: Tensor | None = None) -> Tensor:
        """Scores `[T + 1, B, letters]`. Each step is given the true letter before it, or else its own last guess."""
        device, lengths = self.key.weight.device, torch.tensor([len(word) for word in words])
        source = pad_sequence([self.letters.encode(word) for word in words]).to(device)
        memory, _ = self.encoder(self.embed(source), lengths=lengths)
        keys = self.key(memory) * self.key.out_features**-0.5
        padding = (torch.arange(len(source))[:, None] >= lengths).to(device)

        letter, context, state = self.letters.encode(END * len(words)).to(device), torch.zeros_like(memory[0]), None
        scores = []
        for place in range(len(source) + 1):
            y, state = self.decoder.step(torch.cat([self.embed(letter), context], -1), state)
            attention = (keys * y).sum(-1).masked_fill(padding, -torch.inf).softmax(0)
            context = (attention[..., None] * memory).sum(0)
            scores.append(self.predict(torch.cat([y, context], -1)))
            letter = scores[-1].argmax(-1) if truth is None else truth[place].clamp(min=0)
        return torch.stack(scores)

    def loss(self, words: Sequence[str]) -> Tensor:
        truth = pad_sequence([self.letters.encode(word[::-1] + END) for word in words], padding_value=PADDING)
        truth = truth.to(self.key.weight.device)
        return cross_entropy(self(words, truth).flatten(0, 1), truth.flatten())

    def spell(self, words: Sequence[str]) -> list[str]:
        guesses = self(words).argmax(-1).T.tolist()
        return ["".join(self.letters.strings[number] for number in guess).partition(END)[0] for guess in guesses]


def main(arguments: Sequence[str] | None = None) -> dict[str, float]:
    options = parser_for(__doc__, "a UTF-8 text file", steps=300, hidden=64).parse_args(arguments)
    seen, held_out = split(sorted(set(re.findall(r"\b[^\W\d_]{3,12}\b", read_text(options.file).lower()))))
    torch.manual_seed(0)
    model = Speller(Vocabulary("".join([*seen, END])), options.hidden, options.backend).to(options.device)
    losses = train("spelling", model, model.loss, shuffled_batches(seen, 32), options.steps)

    with torch.no_grad():
        spelt = [guess for batch in in_batches(held_out) for guess in model.spell(batch)]
    print(", ".join(f"{word} -> {guess}" for word, guess in zip(held_out[:4], spelt)))
    accuracy = sum(guess == word[::-1] for word, guess in zip(held_out, spelt)) / len(held_out)
    print(f"held out, {len(held_out)} words: {accuracy:.1%} spelt backwards with no mistake")
    return {"accuracy": accuracy, "first_loss": losses[0], "last_loss": losses[-1]}


if __name__ == "__main__":
    main()
