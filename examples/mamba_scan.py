"""Trains transformers' Mamba on a text, with its selective scan replaced by a plain step under `cellgen.scan`."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Sequence
from functools import partial
from typing import Any
from unittest import mock

import torch
from corpus import Vocabulary, read_text
from torch import Tensor
from torch.nn.functional import cross_entropy, silu, softplus
from training import parser_for, train
from transformers import MambaConfig, MambaForCausalLM
from transformers.models.mamba import modeling_mamba

import cellgen

WINDOW, BATCH = 128, 8


def selective_scan(
    u: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor, delta_bias: Tensor, **options: Any
) -> Any:
    """In the place of transformers' `mamba_selective_scan`, whose tensors are `[batch, features, time]`."""

    def step(S: Tensor, x: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        u, dt, b, c, z = x
        dt = softplus(dt + delta_bias)
        S = torch.exp(A * dt[..., None]) * S + (dt * u)[..., None] * b[:, None]
        return S, ((S * c[:, None]).sum(-1) + D * u) * silu(z)

    xs = [x.permute(2, 0, 1) for x in (u, dt, B, C, z)]
    S, y = cellgen.scan(step, u.new_zeros(len(u), *A.shape), xs, backend=options["backend"])
    return (y.permute(1, 2, 0), S) if options.get("return_last_state") else y.permute(1, 2, 0)


def main(arguments: Sequence[str] | None = None) -> dict[str, float]:
    options = parser_for(__doc__, "a UTF-8 text file", steps=200, hidden=64).parse_args(arguments)
    if not hasattr(modeling_mamba, "mamba_selective_scan"):
        raise SystemExit("this release of transformers has no mamba_selective_scan. The example was written for 5.27")
    text = read_text(options.file)
    if len(text) < 20 * WINDOW:
        raise SystemExit(f"{options.file or 'the text'} has {len(text)} characters, too few to learn from")
    cut = len(text) - len(text) // 10
    vocabulary = Vocabulary(text[:cut])
    seen, held_out = (vocabulary.encode(part).to(options.device) for part in (text[:cut], text[cut:]))
    torch.manual_seed(0)
    config = MambaConfig(vocab_size=len(vocabulary), hidden_size=options.hidden, num_hidden_layers=2, use_cache=False)
    model: Any = MambaForCausalLM(config).to(options.device)

    def loss_on(tokens: Tensor) -> Tensor:
        windows = tokens.unfold(0, WINDOW + 1, 1)[torch.randint(len(tokens) - WINDOW, (BATCH,))]
        return cross_entropy(model(windows[:, :-1]).logits.flatten(0, 1), windows[:, 1:].flatten())

    def held_out_loss_and_seconds() -> tuple[float, float]:
        for _ in range(2):  # the first call compiles
            torch.manual_seed(1)
            start, loss = time.perf_counter(), loss_on(held_out)
            loss.backward()
            found = loss.item(), time.perf_counter() - start
        return found

    with mock.patch.object(modeling_mamba, "mamba_selective_scan", partial(selective_scan, backend=options.backend)):
        train("Mamba", model, loss_on, itertools.repeat(seen), options.steps)
        ours, our_seconds = held_out_loss_and_seconds()
    theirs, their_seconds = held_out_loss_and_seconds()
    print(f"held out: {ours / math.log(2):.3f} bits per character; {theirs / math.log(2):.3f} with transformers' scan")
    print(f"forward and backward: {our_seconds * 1e3:.0f} ms; {their_seconds * 1e3:.0f} ms with transformers' scan")
    return {"loss": ours, "their loss": theirs, "chance": math.log(len(vocabulary))}


if __name__ == "__main__":
    main()
