"""A part-of-speech tagger: two bidirectional LayerNorm LSTM layers, on batches of sentences of any lengths."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from corpus import Sentence, Vocabulary, most_frequent_accuracy, read_sentences, split
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, dropout
from torch.nn.utils.rnn import pad_sequence
from training import in_batches, parser_for, positive, shuffled_batches, train

from cellgen.specs import ln_lstm

# A small treebank has met few of the words that it will be asked about; their endings and shapes stand in for them.
FEATURES: tuple[Callable[[str], str], ...] = (
    str.lower,
    lambda form: form.lower()[-3:],
    lambda form: form.lower()[-2:],
    lambda form: "digit" if form[:1].isdigit() else "capital" if form[:1].isupper() else "other",
)
PADDING = -100  # what cross_entropy ignores


class Tagger(nn.Module):
    def __init__(self, sentences: Sequence[Sentence], hidden: int, backend: str) -> None:
        super().__init__()
        words = [word for sentence in sentences for word in sentence]
        self.vocabularies = [Vocabulary((feature(word.form) for word in words), least=2) for feature in FEATURES]
        self.tags = Vocabulary(word.tag for word in words)
        self.embeddings = nn.ModuleList(nn.Embedding(len(vocabulary), 32) for vocabulary in self.vocabularies)
        self.rnn = ln_lstm(32 * len(FEATURES), hidden, num_layers=2, bidirectional=True, dropout=0.3, backend=backend)
        self.predict = nn.Linear(2 * hidden, len(self.tags))

    def forward(self, sentences: Sequence[Sentence]) -> tuple[Tensor, Tensor]:
        """The scores at each place of the padded batch, and the true tag there."""
        device, columns = self.predict.weight.device, []
        for feature, vocabulary, embed in zip(FEATURES, self.vocabularies, self.embeddings):
            numbers = [vocabulary.encode(feature(word.form) for word in sentence) for sentence in sentences]
            columns.append(embed(pad_sequence(numbers).to(device)))
        x = dropout(torch.cat(columns, -1), 0.3, self.training)
        out, _ = self.rnn(x, lengths=[len(sentence) for sentence in sentences])  # no sorting and no packing
        tags = [self.tags.encode(word.tag for word in sentence) for sentence in sentences]
        return self.predict(out).flatten(0, 1), pad_sequence(tags, padding_value=PADDING).flatten().to(device)


def main(arguments: Sequence[str] | None = None) -> dict[str, float]:
    parser = parser_for(__doc__, "a CoNLL-U file", steps=500, hidden=64)
    parser.add_argument("--limit", type=positive, help="read only this many sentences")
    options = parser.parse_args(arguments)
    seen, held_out = split(read_sentences(options.file, options.limit))
    torch.manual_seed(0)
    model = Tagger(seen, options.hidden, options.backend).to(options.device)
    train("tags", model, lambda batch: cross_entropy(*model(batch)), shuffled_batches(seen, 32), options.steps)

    with torch.no_grad():
        right = sum(int((scores.argmax(-1) == truth).sum()) for scores, truth in map(model, in_batches(held_out)))
    pairs = [[(word.form.lower(), word.tag) for sentence in part for word in sentence] for part in (seen, held_out)]
    accuracy, baseline = right / len(pairs[1]), most_frequent_accuracy(*pairs)
    print(f"held out, {len(pairs[1])} words: {accuracy:.1%} right; each word's most frequent tag gives {baseline:.1%}")
    return {"accuracy": accuracy, "baseline": baseline}


if __name__ == "__main__":
    main()
