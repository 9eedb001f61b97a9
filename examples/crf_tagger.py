"""Train the tagger under a linear-chain CRF, and decode with Viterbi's algorithm."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from corpus import Sentence, most_frequent_accuracy, read_sentences, split
from tagger import PADDING, Tagger
from torch import Tensor, nn
from training import in_batches, parser_for, positive, shuffled_batches, train

from cellgen import scan
from cellgen.specs import crf


class CRFTagger(nn.Module):
    def __init__(self, sentences: Sequence[Sentence], hidden: int, backend: str) -> None:
        super().__init__()
        self.tagger, self.backend = Tagger(sentences, hidden, backend), backend
        self.crf = crf(len(self.tagger.tags), backend=backend)

    def scores(self, sentences: Sequence[Sentence]) -> tuple[Tensor, Tensor]:
        """Each tag's score, `[T, B, tags]`, and the true tags, `[T, B]`."""
        scores, truth = self.tagger(sentences)
        return scores.unflatten(0, (-1, len(sentences))), truth.view(-1, len(sentences))

    def loss(self, sentences: Sequence[Sentence]) -> Tensor:
        scores, truth = self.scores(sentences)
        chain, present, tags = self.crf.cells[0], truth != PADDING, truth.clamp(min=0)
        last = present.sum(0, keepdim=True) - 1
        normalisers = self.crf(scores, mask=present)[0][..., 0].gather(0, last)
        own = scores.gather(2, tags[..., None])[..., 0]
        moves = torch.cat([chain.start[tags[:1]], chain.transitions[tags[:-1], tags[1:]]])
        true_paths = (own + moves)[present].sum() + chain.end[tags.gather(0, last)].sum()
        return torch.div(normalisers.sum() - true_paths, present.sum())

    @torch.no_grad()
    def decode(self, scores: Tensor, present: Tensor) -> Tensor:
        """The best path of each sentence, `[T, B]`."""
        chain = self.crf.cells[0]

        def extend(state: Sequence[Tensor], score: Tensor) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
            before, previous = state
            best = before + score
            return tuple((best[:, :, None] + chain.transitions).max(1)), (previous, best)

        def retrace(tag: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
            return previous.gather(1, tag[:, None])[:, 0], tag

        start = (chain.start.expand_as(scores[0]), torch.zeros_like(scores[0], dtype=torch.long))
        _, (previous, best) = scan(extend, start, scores, mask=present, backend=self.backend)
        last = (best[present.sum(0) - 1, torch.arange(best.shape[1])] + chain.end).argmax(-1)
        tags: Tensor = scan(retrace, last, previous, mask=present, reverse=True, backend=self.backend)[1]
        return tags


def main(arguments: Sequence[str] | None = None) -> dict[str, float]:
    parser = parser_for(__doc__, "a CoNLL-U file", steps=500, hidden=64)
    parser.add_argument("--limit", type=positive, help="read only this many sentences")
    options = parser.parse_args(arguments)
    seen, held_out = split(read_sentences(options.file, options.limit))
    torch.manual_seed(0)
    model = CRFTagger(seen, options.hidden, options.backend).to(options.device)
    train("tags", model, model.loss, shuffled_batches(seen, 32), options.steps)

    with torch.no_grad():
        batches = map(model.scores, in_batches(held_out))
        right = sum(int((model.decode(scores, truth != PADDING) == truth).sum()) for scores, truth in batches)
    pairs = [[(word.form.lower(), word.tag) for sentence in part for word in sentence] for part in (seen, held_out)]
    accuracy, baseline = right / len(pairs[1]), most_frequent_accuracy(*pairs)
    print(f"held out, {len(pairs[1])} words: {accuracy:.1%} right; each word's most frequent tag gives {baseline:.1%}")
    return {"accuracy": accuracy, "baseline": baseline}


if __name__ == "__main__":
    main()
