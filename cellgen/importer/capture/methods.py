"""The function mode of a recording. It sees the methods that dispatch no ATen operator, or a misleading one."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Iterator
from threading import get_ident
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...errors import CellError
from .. import internals, sparse
from ..internals import hidden_from_dynamo
from ..lowering import refusals
from ..specialize.weights import moved
from . import transfers, unfused
from .isolation import is_fake
from .operators import describe
from .pausing import pause_and_resume
from .purity import Unwatched

Handler = Callable[..., Any]  # takes the recording and the function, then the function's own arguments


class MethodWatcher(TorchFunctionMode):
    def __init__(self, recording: Any) -> None:
        super().__init__()
        self._recording, self._thread = recording, get_ident()
        self._pause, self._resume = pause_and_resume()

    @hidden_from_dynamo
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if get_ident() != self._thread:
            return self._call(func, args, kwargs or {})
        # Following the lines of torch and of the recording would double the time, so the watch is paused. It stays on
        # where torch may call the user's code: for a callable argument, or a tensor subclass.
        self._pause()
        try:
            is_plain = _PLAIN.issuperset(types) or all(one in _PLAIN or issubclass(one, Unwatched) for one in types)
            if is_plain and not any(map(callable, (*args, *kwargs.values()) if kwargs else args)):
                return self._call(func, args, kwargs or {})
            return sys.call_tracing(self._call, (func, args, kwargs or {}))
        finally:
            self._resume()

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        recording = self._recording
        if recording.busy or recording.is_over:
            return func(*args, **kwargs)
        if (name := getattr(func, "__name__", "")) not in _QUESTIONS:
            recording.tape.methods.append(name)
            recording.method = name
        recording.watch.is_in_torch = True
        try:
            if recording.intercept is not None and (other := recording.intercept(func, args, kwargs)) is not None:
                func, args, kwargs = other
            recording.arguments = args, kwargs
            if (outline := recording.tape.outline) is not None:
                known = len(recording.tape.numbers)
            if type(func) in internals.OPERATOR_TYPES:
                _check_operator(recording, func, (args, kwargs))
            if func in _HANDLERS and not recording.watch.is_sealed:
                result = _HANDLERS[func](recording, func, *args, **kwargs)
            else:
                result = func(*args, **kwargs)
            if outline is not None and (name not in _QUESTIONS or isinstance(result, Tensor)):
                outline.note(name, (args, [*kwargs.items()]), result, len(recording.tape.numbers) > known)
            return result
        except CellError:
            if not recording.is_over:
                raise
            return func(*args, **kwargs)  # a handler has refused it before it ran
        except RuntimeError:
            if recording.like is None or recording.refusal is not None:
                raise
            # A tensor that is a plain attribute, or that the step makes, has not followed the module's `.to`.
            args, kwargs = internals.tree_map_only(Tensor, lambda tensor: moved(tensor, recording.like), (args, kwargs))
            return func(*args, **kwargs)
        finally:
            recording.watch.is_in_torch, recording.arguments = False, ()


def tensors_in_lists(function: str, arguments: tuple[Any, ...]) -> Iterator[Tensor]:
    """Torch reads their numbers where no mode sees it, when it makes a tensor of such a list."""
    values = [*arguments[0], *arguments[1].values()] if arguments else []
    if function in ("__getitem__", "__setitem__") and values and type(values[1]) is tuple:
        values[1:2] = values[1]
    for value in values:
        if isinstance(value, list | tuple):
            yield from filter(torch.is_tensor, internals.tree_leaves(list(value)))


def _check_operator(recording: Any, operator: Any, arguments: Any) -> None:
    """A library's operator may be made of torch's, which alone would be seen, and also work on raw memory.

    One that takes only weights is evaluated once for each call, as any expression of them is.
    """
    tensors = list(filter(torch.is_tensor, internals.tree_leaves(arguments)))
    if internals.namespace_of(operator) not in _TORCHS and (not tensors or recording.has_rows(tensors)):
        raise recording.refuse(
            f"{operator} is not one of torch's operators. Write it with those, or move it out of the step"
        )


def _reads_arguments(recording: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
    recording.check_readable(list(filter(torch.is_tensor, (*args, *kwargs.values()))))
    return func(*args, **kwargs)


def _splits(recording: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
    cuts = [*args[1:], *(value for name, value in kwargs.items() if name != "input")]
    if tensors := list(filter(torch.is_tensor, cuts)):
        recording.check_readable(tensors)
    return func(*args, **kwargs)


def _reads(recording: Any, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    recording.busy = True
    try:
        recording.check_readable([tensor])
        if func in _EXPOSE_MEMORY and tensor.is_cpu:
            recording.exposed.append((tensor, tensor.detach().clone()))
        return func(tensor, *args, **kwargs)
    finally:
        recording.busy = False


def _asks(recording: Any, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """For `requires_grad` and its like, whose answer may differ between steps. A rehearsal gets the real step's."""
    answer, asked = func(tensor, *args, **kwargs), recording.tape.asked
    if not isinstance(tensor, nn.Parameter):
        asked.append(answer := recording.told[len(asked)] if len(asked) < len(recording.told) else answer)
    return answer


def _asks_of_memory(recording: Any, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not is_fake(tensor) and recording.has_rows([tensor]):
        raise recording.refuse(refusals.MEMORY)
    return func(tensor, *args, **kwargs)


def _reads_gradient(recording: Any, func: Any, tensor: Tensor) -> Any:
    if recording.has_rows([tensor]):  # a stand-in has none
        raise recording.refuse(refusals.AUTOGRAD)
    return func(tensor)


def _may_copy(recording: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
    """Whether `reshape` and its like make a view depends on the layout, and a later write in place would show that."""
    result = func(*args, **kwargs)
    recording.maybe_views.append((args[0] if args else kwargs["input"], result))
    return result


def _sets_requires_grad(recording: Any, func: Any, tensor: Tensor, requires_grad: bool = True) -> Any:
    if tensor.requires_grad != requires_grad and not recording.is_in_backward:  # as `once_differentiable` does
        raise recording.refuse(refusals.REQUIRES_GRAD)
    return func(tensor, requires_grad)


def _refused(reason: str) -> Handler:
    def handler(recording: Any, *_: Any, **__: Any) -> Any:
        raise recording.refuse(reason)

    return handler


def _graph(recording: Any, func: Any, tensor: Tensor) -> Any:
    """Refuses a read of `grad_fn`, since the reader may register a hook on that node."""
    frame = sys._getframe(3)
    if frame.f_globals.get("__name__") in ("torch.utils.hooks", "torch.nn.modules.module"):
        owner = next(outer.f_locals["self"] for outer, _ in traceback.walk_stack(frame) if "self" in outer.f_locals)
        raise recording.refuse(refusals.BACKWARD_HOOK, thing=vars(owner).get("module", owner))
    raise recording.refuse(refusals.GRADIENT_HOOK)


def _new_data(recording: Any, func: Any, tensor: Tensor, value: Tensor) -> Any:
    raise recording.refuse(refusals.NEW_DATA, thing=tensor)


def _all(recording: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
    """Keeps a distribution's validation of its arguments off the tape, where it would be a branch on data."""
    # With a dim, it is part of a constraint that the user may be checking for a purpose.
    if len(args) + len(kwargs) == 1 and sys._getframe(3).f_globals.get("__name__") in _VALIDATING:
        with internals.dispatch_modes_bypassed():
            return not recording.must_check() or bool(func(*args, **kwargs))
    return func(*args, **kwargs)


def _one_hot(recording: Any, func: Any, tensor: Tensor, num_classes: int = -1) -> Any:
    """Records `one_hot` as one operation, since the operations that it is made of read the indices to check them."""
    if num_classes < 0:
        raise recording.refuse("one_hot without num_classes takes its width from the data. Pass num_classes")
    return recording.call(describe(torch.ops.aten.one_hot.default), (tensor, num_classes), {})


def _with(replacement: Callable[..., Any]) -> Handler:
    return lambda recording, func, *args, **kwargs: replacement(*args, **kwargs)


_TORCHS = ("aten", "prim", "prims", "profiler")  # namespaces of operators
_PLAIN = frozenset((Tensor, nn.Parameter))
_VALIDATING = ("torch.distributions.distribution", "torch.distributions.constraints")
_QUESTIONS = frozenset(("__get__", "size", "dim", "__len__", "numel", "is_contiguous", "contiguous"))
_PROPERTIES: Any = Tensor
_EXPOSE_MEMORY = (Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)
_OF_MEMORY = (Tensor.stride, Tensor.storage_offset, Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage)
_HANDLERS: dict[Any, Handler] = {
    **dict.fromkeys((Tensor.contiguous, Tensor.reshape, Tensor.reshape_as, Tensor.flatten, Tensor.ravel), _may_copy),
    **dict.fromkeys((torch.reshape, torch.flatten, torch.ravel), _may_copy),
    **dict.fromkeys((Tensor.is_contiguous, _PROPERTIES.requires_grad.__get__, _PROPERTIES.is_leaf.__get__), _asks),
    **dict.fromkeys((*_OF_MEMORY, *internals.MEMORY_QUERIES), _asks_of_memory),
    **dict.fromkeys((Tensor.is_set_to, Tensor.dim_order), _asks_of_memory),
    **dict.fromkeys((Tensor.requires_grad_, _PROPERTIES.requires_grad.__set__), _sets_requires_grad),
    **dict.fromkeys((Tensor.detach_, torch.detach_), _refused(refusals.REQUIRES_GRAD)),
    **dict.fromkeys((_PROPERTIES.grad.__set__, _PROPERTIES.grad.__delete__), _refused(refusals.AUTOGRAD)),
    **dict.fromkeys((Tensor.tolist, Tensor.__repr__, Tensor.__format__), _reads),
    # `torch.Tensor([v])` calls these with dispatch modes off.
    **dict.fromkeys((Tensor.__float__, Tensor.__int__, Tensor.__index__, Tensor.__complex__), _reads),
    **dict.fromkeys(_EXPOSE_MEMORY, _reads),
    **dict.fromkeys(internals.READING_DATA, _reads_arguments),
    **dict.fromkeys((torch.tensor_split, Tensor.tensor_split), _splits),
    **dict.fromkeys((Tensor.is_conj, torch.is_conj), _asks),
    **dict.fromkeys((Tensor.apply_, Tensor.map_), _refused(refusals.BRANCH)),
    **dict.fromkeys((Tensor.register_hook, Tensor.retain_grad), _refused(refusals.GRADIENT_HOOK)),
    Tensor.register_post_accumulate_grad_hook: _refused(refusals.GRADIENT_HOOK),
    **dict.fromkeys((Tensor.backward, torch.autograd.backward, torch.autograd.grad), _refused(refusals.AUTOGRAD)),
    _PROPERTIES.grad.__get__: _reads_gradient,
    _PROPERTIES.data.__set__: _new_data,
    _PROPERTIES.grad_fn.__get__: _graph,
    **dict.fromkeys((*internals.VALIDITY_CHECKS, Tensor.all), _all),
    **dict.fromkeys((Tensor.__getitem__, Tensor.__setitem__), transfers.indexed),
    **dict.fromkeys((torch.tensor, torch.as_tensor, Tensor.new_tensor), transfers.literal),
    F.one_hot: _one_hot,
    **dict.fromkeys(sparse.PRODUCTS, sparse.product),
    **{function: _with(replacement) for function, replacement in unfused.REPLACEMENTS.items()},
}
