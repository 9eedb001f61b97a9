"""Conditions on a tensor's values, in a form that `assert_on_device` takes under every transform."""

from __future__ import annotations

import torch
from torch import Tensor

from ..calls.autograd import is_plain_autograd
from ..calls.custom_op import NAMESPACE
from ..export.mode import is_symbolic
from ..internals import is_compiling, is_traced
from ..memory import is_plain


def is_hidden(tensor: Tensor) -> bool:
    """Whether Python cannot look at its values, even by waiting for them."""
    if is_symbolic() or is_traced() or tensor.is_meta or not (is_plain(tensor) and is_plain_autograd()):
        return True
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def everywhere(holds: Tensor) -> Tensor:
    """`holds.all()`, also across the rows of a `vmap`, for which an assertion has no rule."""
    result: Tensor = holds.all() if is_compiling() or is_plain_autograd() else _in_all_rows(holds)
    return result


@torch.library.custom_op(f"{NAMESPACE}::in_all_rows", mutates_args=())
def _in_all_rows(holds: Tensor) -> Tensor:
    return holds.all()


_in_all_rows.register_vmap(lambda _info, _axes, holds: (_in_all_rows(holds), None))
