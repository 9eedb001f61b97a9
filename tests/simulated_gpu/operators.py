"""The operators that torch calls only for CUDA tensors, and those to which it then passes more than a CPU takes."""

import torch

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")


def _on_host(function):
    """`function` gets and gives CPU tensors."""

    def moved(value, device):
        if isinstance(value, tuple):
            return tuple(moved(item, device) for item in value)
        return torch.ops.simulated_gpu.seen_from(value, torch.device(device)) if torch.is_tensor(value) else value

    def kernel(*arguments):
        with torch._C._AutoDispatchBelowAutograd(), torch._C._DisableAutocast():
            return moved(function(*moved(arguments, "cpu")), "cuda:0")

    return kernel


def _wide(*tensors):
    """CUDA's fused kernels compute in at least float32. An absent tensor is 0."""
    return [0 if t is None else t.to(torch.promote_types(t.dtype, torch.float32)) for t in tensors]


def _like(model, *tensors):
    return tuple(None if tensor is None else tensor.to(model.dtype) for tensor in tensors)


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    i, f, g, o = sum(_wide(from_input, from_hidden, input_bias, hidden_bias)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    new = f * cell + i * g
    return _like(cell, o * new.tanh(), new, torch.cat([i, f, g, o], 1))


def _lstm_cell_backward(d_hidden, d_cell, cell, new, gates, has_bias):
    d_hidden, d_cell, new, gates = _wide(d_hidden, d_cell, new, gates)
    (i, f, g, o), squashed = gates.chunk(4, 1), new.tanh()
    d_new = d_cell + d_hidden * o * (1 - squashed**2)
    parts = [d_new * g * i * (1 - i), d_new * cell * f * (1 - f), d_new * i * (1 - g**2)]
    d_gates = torch.cat([*parts, d_hidden * squashed * o * (1 - o)], 1)
    return _like(cell, d_gates, d_new * f, d_gates.sum(0) if has_bias else None)


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    x_r, x_z, x_n = sum(_wide(from_input, input_bias)).chunk(3, 1)
    h_r, h_z, h_n = sum(_wide(from_hidden, hidden_bias)).chunk(3, 1)
    r, z = (x_r + h_r).sigmoid(), (x_z + h_z).sigmoid()
    n = (x_n + r * h_n).tanh()
    return _like(hidden, n + z * (hidden - n), torch.cat([r, z, n, hidden, h_n], 1))


def _gru_cell_backward(d_new, saved, has_bias):
    r, z, n, hidden, h_n = _wide(saved)[0].chunk(5, 1)
    d_n = d_new * (1 - z) * (1 - n**2)
    shared = [d_n * h_n * r * (1 - r), d_new * (hidden - n) * z * (1 - z)]
    d_gates = torch.cat([*shared, d_n], 1), torch.cat([*shared, d_n * r], 1)
    return _like(saved, *d_gates, d_new * z, *(d.sum(0) if has_bias else None for d in d_gates))


def _rms_norm(x, shape, weight, eps):
    (wide,), axes = _wide(x), list(range(-len(shape), 0))
    scale = (wide.square().mean(axes, keepdim=True) + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    return (wide * scale * (1 if weight is None else weight)).to(x.dtype), scale


def _rms_norm_backward(d_result, x, shape, scale, weight, wanted):
    normal, d_normal = x * scale, _wide(d_result)[0] * (1 if weight is None else weight)
    d_x = scale * (d_normal - normal * (d_normal * normal).mean(list(range(-len(shape), 0)), keepdim=True))
    return d_x.to(x.dtype), None if weight is None else (d_result * normal).sum_to_size(weight.shape).to(weight.dtype)


def _softmax(operator):
    return lambda x, axis, widen: operator(x.float() if widen else x, axis, False)


def _softmax_backward(operator):
    return lambda d_result, result, axis, dtype: operator(d_result, result, axis, d_result.dtype).to(dtype)


def register():
    kernels = {
        "_thnn_fused_lstm_cell": _lstm_cell,
        "_thnn_fused_lstm_cell_backward_impl": _lstm_cell_backward,
        "_thnn_fused_gru_cell": _gru_cell,
        "_thnn_fused_gru_cell_backward": _gru_cell_backward,
        "_fused_rms_norm": _rms_norm,
        "_fused_rms_norm_backward": _rms_norm_backward,
    }
    for name in ("_softmax", "_log_softmax"):
        kernels[name] = _softmax(getattr(aten, name))
        kernels[f"{name}_backward_data"] = _softmax_backward(getattr(aten, f"{name}_backward_data"))
    for name, function in kernels.items():
        _library.impl(name, _on_host(function), "CUDA")
