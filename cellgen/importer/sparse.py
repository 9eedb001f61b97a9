"""Products with a sparse matrix, as reads and sums at its indices, which a tape can show."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .internals import dispatch_modes_bypassed, sparse_indices_of, sparse_values_of, version_of

PRODUCTS = (torch.sparse.mm, torch.mm, torch.spmm, torch.matmul, Tensor.mm, Tensor.matmul, Tensor.__matmul__)


class _Entries(NamedTuple):
    key: tuple[int, ...]  # which changes if the matrix does
    rows: Tensor
    columns: Tensor
    values: Tensor


_known = WeakIdKeyDictionary()  # since every step must close over the same tensors


def product(recording: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
    """Any other use of a sparse tensor is left to the recording, which refuses it."""
    is_dense = [one.layout == torch.strided for one in args if isinstance(one, Tensor) and not kwargs]
    if sorted(is_dense) != [False, True] or not recording.takes_sparse:
        return func(*args, **kwargs)
    matrix, dense = args if is_dense[1] else args[::-1]
    with dispatch_modes_bypassed():
        fits = matrix.dim() == dense.dim() == 2 and args[0].shape[1] == args[1].shape[0] and matrix.dtype == dense.dtype
        entries = _entries_of(matrix) if fits and not matrix.requires_grad else None
    if entries is None:
        return func(*args, **kwargs)
    if is_dense[0]:
        return _along_edges(dense, entries.rows, entries.columns, entries.values, matrix.shape[1])
    return _along_edges(dense.t(), entries.columns, entries.rows, entries.values, matrix.shape[0]).t().contiguous()


def _along_edges(dense: Tensor, sources: Tensor, targets: Tensor, weights: Tensor, width: int) -> Tensor:
    return dense.new_zeros(dense.shape[0], width).index_add(1, targets, dense.index_select(1, sources) * weights)


def _entries_of(matrix: Tensor) -> _Entries | None:
    is_listed = matrix.layout == torch.sparse_coo
    if not (is_listed or matrix.layout == torch.sparse_csr) or matrix.dense_dim():
        return None
    values = sparse_values_of(matrix)() if is_listed else matrix.values()
    rows, columns = sparse_indices_of(matrix)() if is_listed else (matrix.crow_indices(), matrix.col_indices())
    key = version_of(matrix), values.data_ptr(), columns.data_ptr(), len(values)
    if matrix not in _known or _known[matrix].key != key:
        _known[matrix] = _Entries(key, rows if is_listed else torch.repeat_interleave(rows.diff()), columns, values)
    entries: _Entries = _known[matrix]
    return entries
