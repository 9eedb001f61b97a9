"""The forward algorithm of a linear-chain conditional random field. `x` has a score for each tag.

Lafferty, McCallum and Pereira, "Conditional Random Fields: Probabilistic Models for Segmenting and Labeling Sequence
Data" (2001). The output is the logarithm of the normaliser, as if the sequence ended at that step.
"""

from functools import partial
from typing import Annotated

from torch.nn.init import uniform_

from cellgen import D, Init, Input, State, Value, cell, emit, logsumexp, param

SMALL = partial(uniform_, a=-0.1, b=0.1)


@cell
def crf(x: Input, before: Annotated[State, D, Init(lambda: param("start", D, SMALL))]) -> tuple[Value, tuple[Value]]:
    # The state is each tag's total before its own score, so that the first step is like any other.
    alpha = emit(before + x, "alpha")
    onward = logsumexp(alpha[..., None] + param("transitions", (D, D), SMALL), -2)
    return logsumexp(alpha + param("end", D, SMALL), -1), (onward,)
