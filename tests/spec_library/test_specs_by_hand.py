"""The specs with several axes against plain torch, written from their sources' equations and in their sources' forms.

Each step takes the parameters by name, a batch of inputs and the states. It returns the output, the states, and what
the spec emits.
"""

import math

import pytest
import torch
from torch.nn import functional as F

from cellgen import specs
from cellgen.tools.oracle import example_layer

T, B, HEADS = 5, 3, 2
SOURCES = [7, 2, 4]


def dense(p, name, v):
    return F.linear(v, p[f"{name}.weight"], p.get(f"{name}.bias"))


def by_head(v):
    """A column for each head."""
    return v.reshape(B, HEADS, -1, 1)


def mlstm_step(p, x, C, n):
    """With no stabiliser, which changes nothing in exact arithmetic."""
    q, k, v, o, i, f = (by_head(dense(p, name, x)) for name in "qkvoif")
    k = k / math.sqrt(k.shape[-2])
    C = f.sigmoid() * C + i.exp() * v @ k.mT
    n = f.sigmoid() * n + i.exp() * k
    return (o.sigmoid() * (C @ q) / (n.mT @ q).abs().clamp(min=1)).flatten(1), (C, n), {}


def gated_delta_step(p, x, S):
    q, k, v = (by_head(F.silu(dense(p, name, x))) for name in "qkv")
    q, k = q / q.norm(dim=-2, keepdim=True), k / k.norm(dim=-2, keepdim=True)
    alpha = by_head((-p["log_decay"].exp() * F.softplus(dense(p, "elapsed", x))).exp())
    beta, size = by_head(dense(p, "rate", x).sigmoid()), k.shape[-2]
    S = S @ (alpha * (torch.eye(size) - beta * k @ k.mT)) + beta * v @ k.mT
    return (S @ q).flatten(1) / math.sqrt(size), (S,), {}


def kda_step(p, x, S):
    q, k, v = (by_head(F.silu(dense(p, name, x))) for name in "qkv")
    q, k = q / q.norm(dim=-2, keepdim=True), k / k.norm(dim=-2, keepdim=True)
    elapsed = F.softplus(dense(p, "elapsed", dense(p, "elapsed_down", x))).view(B, HEADS, -1)
    alpha = (-p["log_decay"].exp()[:, None] * elapsed).exp()
    beta, size = by_head(dense(p, "rate", x).sigmoid()), k.shape[-2]
    S = (torch.eye(size) - beta * k @ k.mT) @ torch.diag_embed(alpha) @ S + beta * k @ v.mT
    return (S.mT @ q).flatten(1) / math.sqrt(size), (S,), {}


def mamba_step(p, x, S):
    u, z = dense(p, "ih", x).chunk(2, 1)
    u = F.silu(u)
    dt = F.softplus(dense(p, "elapsed", dense(p, "elapsed_down", u)))
    A, b, c = -p["log_decay"].exp(), dense(p, "b", u), dense(p, "c", u)
    S = torch.einsum("bd,dn->bdn", dt, A).exp() * S + torch.einsum("bd,bn,bd->bdn", dt, b, u)
    return (torch.einsum("bdn,bn->bd", S, c) + p["skip"] * u) * F.silu(z), (S,), {}


def mamba2_step(p, x, S):
    u, b, c = (F.silu(dense(p, name, x)) for name in "ubc")
    dt = by_head(F.softplus(dense(p, "elapsed", x)))
    S = (-p["log_decay"].exp()[:, None, None] * dt).exp() * S + dt * by_head(u) @ b[:, None, None]
    y = S @ c[:, None, :, None] + p["skip"][:, None, None] * by_head(u)
    gated = y.flatten(1) * F.silu(dense(p, "gate", x))
    return F.rms_norm(gated, gated.shape[1:], p["norm.weight"], 1e-5), (S,), {}


def rwkv7_step(p, x, S):
    r, k, v = (by_head(dense(p, name, x)) for name in "rkv")
    w = (-(-F.softplus(-dense(p, "w_up", dense(p, "w_down", x).tanh())) - 0.5).exp()).exp()
    a = by_head(dense(p, "a_up", dense(p, "a_down", x)).sigmoid())
    kappa = F.normalize(k * p["erase"][..., None], dim=-2)
    k = torch.lerp(k, k * a, p["replace"][..., None])
    S = S @ (torch.diag_embed(w.view(B, HEADS, -1)) - kappa @ (a * kappa).mT) + v @ k.mT
    y = F.group_norm((S @ r).flatten(1), HEADS, p["gain"].flatten(), p["shift"].flatten(), eps=64e-5)
    y = y + (v @ (r * p["bonus"][..., None]).mT @ k).flatten(1)
    return y * dense(p, "g_up", dense(p, "g_down", x).sigmoid()), (S,), {}


def on_lstm_step(p, x, h, c):
    first, second = (dense(p, "master_ih", x) + dense(p, "master_hh", h)).chunk(2, 1)
    master_i = (1 - first.softmax(1).cumsum(1)).repeat_interleave(3, 1)
    master_f = second.softmax(1).cumsum(1).repeat_interleave(3, 1)
    i, f, g, o = (dense(p, "ih", x) + dense(p, "hh", h)).chunk(4, 1)
    forget = master_f * (f.sigmoid() * master_i + 1 - master_i)
    write = master_i * (i.sigmoid() * master_f + 1 - master_f)
    c = forget * c + write * g.tanh()
    h = o.sigmoid() * c.tanh()
    return h, (h, c), {"distance": (1 - master_f).mean(1, keepdim=True)}


def ltc_step(p, x, v, dt):
    def joined(field):
        return torch.cat([p[f"sensory.{field}"], p[f"recurrent.{field}"]])

    inertia, leak = F.softplus(p["capacity"]) / (dt / 3), F.softplus(p["leak"])
    for _ in range(3):
        sources = torch.cat([x, v], 1)[:, :, None]
        g = F.softplus(joined("weight")) * (joined("slope") * (sources - joined("midpoint"))).sigmoid()
        v = (inertia * v + leak * p["rest"] + (g * joined("reversal")).sum(1)) / (inertia + leak + g.sum(1))
    return v, (v,), {}


def lru_step(p, x, h):
    """In complex numbers, as in the paper's appendix."""
    decay = torch.exp(-p["nu_log"].exp() + 1j * p["theta_log"].exp())
    into, out_of = torch.complex(*p["B.weight"].chunk(2)), torch.complex(*p["C.weight"].chunk(2, 1))
    h = decay * h + (x + 0j) @ (into * (1 - decay.abs() ** 2).sqrt()[:, None]).T
    return (h @ out_of.T).real + p["D"] * x, (h,), {}


def kalman_step(p, x, mean, P):
    A, C = p["transition"], p["observation"]
    Q, R = (p[name] @ p[name].T for name in ("process_noise", "measurement_noise"))
    z = dense(p, "measure", x) if "measure.weight" in p else x
    mean, P = mean @ A.T, A @ P @ A.T + Q
    S = C @ P @ C.T + R
    likelihood = torch.distributions.MultivariateNormal(mean @ C.T, S).log_prob(z)
    K = P @ C.T @ S.inverse()
    mean = mean + (K @ (z - mean @ C.T)[..., None])[..., 0]
    return mean, (mean, P - K @ C @ P), {"log_likelihood": likelihood[:, None]}


def rssm_step(p, x, h, z, action, drawn):
    def activated(name, v):
        return F.silu(F.rms_norm(v, v.shape[1:], p[f"{name}_norm.weight"], 1e-4))

    def mlp(name, v):
        return activated(name, dense(p, name, v))

    def in_blocks(weight, v):
        return torch.einsum("goi,bgi->bgo", weight.unflatten(0, (2, -1)), v).flatten(1)

    def chances(name, v):
        return 0.9 * dense(p, name, v).view(B, 3, 4).softmax(-1) + 0.1 / 4

    action = action / action.detach().abs().clamp(min=1)
    shared = torch.cat([mlp("from_h", h), mlp("from_z", z.flatten(1)), mlp("from_action", action)], 1)
    seen = torch.cat([h.view(B, 2, -1), shared[:, None].expand(B, 2, -1)], -1)
    core = activated("core", in_blocks(torch.cat([p["own.weight"], p["shared.weight"]], 1), seen) + p["shared.bias"])
    reset, new, change = (
        in_blocks(p[f"{name}.weight"], core.view(B, 2, -1)) + p[f"{name}.bias"] for name in ("reset", "new", "change")
    )
    h = torch.lerp(h, (reset.sigmoid() * new).tanh(), (change - 1).sigmoid())
    prior = chances("prior", mlp("imagine_2", mlp("imagine_1", h)))
    posterior = chances("posterior", mlp("observe", torch.cat([h, x], 1)))
    z = drawn + posterior - posterior.detach()
    return torch.cat([h, z.flatten(1)], 1), (h, z), {"prior": prior.log(), "posterior": posterior.log()}


def lstm_cell(p, name, v, h, c):
    weight = p[f"{name}.weight"]
    return torch.lstm_cell(v, (h, c), *weight.split([v.shape[1], h.shape[1]], 1), p[f"{name}.bias"], None)


def align(energies, memory):
    """Over the positions that each source has."""
    shares = energies.exp() * (torch.arange(memory.shape[1]) < torch.tensor(SOURCES)[:, None])
    weights = shares / shares.sum(1, keepdim=True)
    return weights, (weights[..., None] * memory).sum(1)


def luong_step(p, x, attentional, h, c, memory):
    h, c = lstm_cell(p, "gates", torch.cat([x, attentional], 1), h, c)
    weights, context = align(torch.einsum("bi,ji,bsj->bs", h, p["query.weight"], memory), memory)
    attentional = dense(p, "out", torch.cat([context, h], 1)).tanh()
    return attentional, (attentional, h, c), {"weights": weights}


def bahdanau_step(p, x, s, memory):
    energies = (dense(p, "query", s)[:, None] + dense(p, "key", memory)).tanh() @ p["score.weight"][0]
    weights, context = align(energies, memory)
    (W_r, W_z, W), (C_r, C_z, C) = (part.chunk(3) for part in p["ih.weight"].tensor_split([x.shape[1]], 1))
    (U_r, U_z), (b_r, b_z, b) = p["hh.weight"].chunk(2), p["ih.bias"].chunk(3)
    r = (x @ W_r.T + s @ U_r.T + context @ C_r.T + b_r).sigmoid()
    z = (x @ W_z.T + s @ U_z.T + context @ C_z.T + b_z).sigmoid()
    s = torch.lerp(s, (x @ W.T + dense(p, "candidate", r * s) + context @ C.T + b).tanh(), z)
    return s, (s,), {"weights": weights, "context": context}


def location_attention_step(p, x, h, c, query, query_c, context, weights, total, memory):
    query, query_c = lstm_cell(p, "attention_gates", torch.cat([x, context], 1), query, query_c)
    features = F.conv1d(torch.stack([weights, total], 1), p["filters.weight"], padding=2).mT
    summed = dense(p, "query", query)[:, None] + dense(p, "key", memory) + dense(p, "location", features)
    weights, context = align(summed.tanh() @ p["score.weight"][0], memory)
    h, c = lstm_cell(p, "decoder_gates", torch.cat([query, context], 1), h, c)
    return torch.cat([h, context], 1), (h, c, query, query_c, context, weights, total + weights), {"weights": weights}


def zeros(*shapes):
    return [torch.zeros(B, *shape, dtype=torch.float64) for shape in shapes]


def layer_of(name, **settings):
    sizes = {"input_size": 5, "hidden_size": 6} | settings
    return example_layer(getattr(specs, name), backend="torch", dtype=torch.float64, **sizes)


def sequence(width):
    return torch.randn(T, B, width, dtype=torch.float64, requires_grad=True)


def assert_follows(step, state, layer, x, results, further, **statics):
    """`results` are the layer's output and emitted values, by name."""
    p, found = dict(layer.cells[0].named_parameters()), []
    for t in range(T):
        y, state, emitted = step(p, x[t], *state, **{name: value[t] for name, value in further.items()}, **statics)
        found.append({"output": y, **emitted})
    expected = {name: torch.stack([at[name] for at in found]) for name in found[0]}
    torch.testing.assert_close(results, expected, atol=1e-10, rtol=1e-9)
    leaves = [x, *p.values(), *statics.values(), *(value for value in further.values() if value.requires_grad)]
    weights = [torch.randn_like(value) for value in expected.values()]
    ours, theirs = (torch.autograd.grad([of[name] for name in expected], leaves, weights) for of in (results, expected))
    torch.testing.assert_close(ours, theirs, atol=1e-9, rtol=1e-8)


def run(layer, x, collect=(), **further):
    output, _, *emitted = layer(x, **further, **{"collect": collect} if collect else {})
    return {"output": output, **(emitted[0] if emitted else {})}


@pytest.mark.parametrize(
    ("name", "settings", "step", "shapes", "collect"),
    [
        ("mlstm", {"heads": HEADS, "eps": 0.0}, mlstm_step, [(HEADS, 3, 3), (HEADS, 3, 1)], ()),
        ("gated_delta", {"heads": HEADS}, gated_delta_step, [(HEADS, 3, 3)], ()),
        ("kda", {"heads": HEADS}, kda_step, [(HEADS, 3, 3)], ()),
        ("mamba", {"state_size": 4, "rank": 2}, mamba_step, [(6, 4)], ()),
        ("mamba2", {"heads": HEADS, "state_size": 4}, mamba2_step, [(HEADS, 3, 4)], ()),
        ("rwkv7", {"heads": HEADS, "rank": 4}, rwkv7_step, [(HEADS, 3, 3)], ()),
        ("on_lstm", {"hidden_size": 12, "chunk_size": 3}, on_lstm_step, [(12,), (12,)], ("distance",)),
        ("lru", {}, lru_step, [(6,)], ()),
    ],
    ids=["mlstm", "gated_delta", "kda", "mamba", "mamba2", "rwkv7", "on_lstm", "lru"],
)
def test_a_spec_follows_its_equations(name, settings, step, shapes, collect):
    layer, x = layer_of(name, **settings), sequence(5)
    assert_follows(step, zeros(*shapes), layer, x, run(layer, x, collect), {})


@pytest.mark.parametrize(
    ("name", "settings", "step", "widths", "collect"),
    [
        ("luong", {}, luong_step, [6, 6, 6], ("weights",)),
        ("bahdanau", {"memory_size": 4, "attention_size": 3}, bahdanau_step, [6], ("weights", "context")),
        (
            "location_attention",
            {"memory_size": 4, "attention_size": 3, "filters": 2, "kernel_size": 5, "state_dropout": 0.0},
            location_attention_step,
            [6, 6, 6, 6, 4, 7, 7],
            ("weights",),
        ),
    ],
    ids=["luong", "bahdanau", "location_attention"],
)
def test_a_decoder_follows_its_equations(name, settings, step, widths, collect):
    layer, x = layer_of(name, **settings), sequence(5)
    memory = torch.randn(B, max(SOURCES), settings.get("memory_size", 6), dtype=torch.float64, requires_grad=True)
    results = run(layer, x, collect, memory=memory, source_lengths=SOURCES)
    assert_follows(step, zeros(*([width] for width in widths)), layer, x, results, {}, memory=memory)


def test_crf_sums_over_every_path():
    layer, x = specs.crf(3, backend="torch", dtype=torch.float64), sequence(3)
    p, paths = layer.cells[0], torch.cartesian_prod(*[torch.arange(3)] * T)
    moves = p.start[paths[:, 0]] + p.transitions[paths[:, :-1], paths[:, 1:]].sum(1) + p.end[paths[:, -1]]
    scores = x.transpose(0, 1)[:, torch.arange(T), paths].sum(-1) + moves
    torch.testing.assert_close(layer(x)[0][-1, :, 0], scores.logsumexp(-1))


def test_location_attention_has_the_sizes_of_tacotron_2():
    layer = specs.location_attention(256, 1024, memory_size=512, device="meta")
    assert {name: p.shape for name, p in layer.cells[0].named_parameters() if p.dim() > 1} == {
        "attention_gates.weight": (4096, 256 + 512 + 1024),
        "filters.weight": (32, 2, 31),
        "key.weight": (128, 512),
        "location.weight": (128, 32),
        "query.weight": (128, 1024),
        "score.weight": (1, 128),
        "decoder_gates.weight": (4096, 1024 + 512 + 1024),
    }


def test_mlstm_stays_finite_where_its_input_gate_would_overflow():
    layer, x = specs.mlstm(5, 8, backend="torch"), torch.randn(T, B, 5, requires_grad=True)
    with torch.no_grad():
        layer.cells[0].i.bias += 200
    output, _ = layer(x)
    assert output.isfinite().all() and torch.autograd.grad(output.sum(), x)[0].isfinite().all()


def test_ltc_follows_its_equations_and_rests_while_no_time_passes():
    layer, x, dt = layer_of("ltc", unfolds=3), sequence(5), (sequence(1).detach().abs() + 0.1).requires_grad_()
    assert_follows(ltc_step, zeros((6,)), layer, x, run(layer, x, dt=dt), {"dt": dt})
    v = torch.randn(1, B, 6, dtype=torch.float64)
    torch.testing.assert_close(layer(x, v, dt=0 * dt)[1], v)


@pytest.mark.parametrize("settings", [{"measured": 3}, {"input_size": 2, "project": False}], ids=str)
def test_kalman_follows_its_equations(settings):
    layer = layer_of("kalman", hidden_size=4, **settings)
    x, start = sequence(layer.input_size), [*zeros((4,)), torch.eye(4, dtype=torch.float64).expand(B, 4, 4)]
    assert_follows(kalman_step, start, layer, x, run(layer, x, ("log_likelihood",)), {})


def test_rssm_follows_its_equations_given_its_samples():
    layer = layer_of("rssm", action_size=2, variables=3, classes=4, mlp_size=7, blocks=2, unimix=0.1)
    x, action = sequence(5), sequence(2)
    results = run(layer, x, ("prior", "posterior"), action=action)
    drawn = F.one_hot(results["output"][..., 6:].view(T, B, 3, 4).argmax(-1), 4)
    assert_follows(rssm_step, zeros((6,), (3, 4)), layer, x, results, {"action": action, "drawn": drawn})


def test_rssm_samples_its_posterior_in_eval_mode_too():
    layer = layer_of("rssm", action_size=2, variables=3, classes=4, mlp_size=7, blocks=2, unimix=0.1).eval()
    x, action = (sequence(width)[:1, :1].expand(1, 8000, width) for width in (5, 2))
    results = run(layer, x, ("posterior", "z"), action=action)
    torch.testing.assert_close(results["z"].mean(1), results["posterior"][:, 0].exp(), atol=0.025, rtol=0)
