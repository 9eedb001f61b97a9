"""Loops in the styles of real libraries, each with a function that makes its arguments."""

import torch
from torch import nn
from torch.nn import functional as F

T, B, H = 7, 3, 4
STYLES = {}


def numbers(*shape):
    return torch.randn(shape, requires_grad=True)


def style(arguments):
    def register(function):
        STYLES[function.__name__] = function, arguments
        return function

    return register


@style(lambda: (nn.GRUCell(H, H), numbers(T, B, H)))
def over_a_tensor(unit, words):
    h = None
    for word in words:
        h = unit(word, h)
    return h


@style(lambda: (numbers(B, T), numbers(1)))
def ring_buffer(x, gain):
    line, outputs = torch.zeros(B, 2, 5), []
    for t in range(T):
        y = x[:, t] + gain * line[:, 1, t % 5 - 3] + line[..., None, t % 5].sum((1, 2))
        line = line.clone()
        line[:, :, t % 5] = y[:, None]
        line[:, 0, -t % 5] = 0.5
        outputs.append(y)
    return torch.stack(outputs, 1), line


SPARSE = torch.tensor([[0, 1.0, 0, 0], [0.5, 0, 0, -1], [0, 0, 0, 0], [0, 0.25, 2, 0]], dtype=torch.float64).to_sparse()


@style(lambda: (numbers(T, B, H),))
def on_a_graph(xs):
    h = torch.zeros(B, H)
    for x in xs:
        h = torch.tanh(torch.sparse.mm(SPARSE, h.T).T + x)
    return h


@style(lambda: (nn.LSTMCell(H, H), numbers(B, T, H)))
def appending(cell, x):
    h = c = x.new_zeros(len(x), H)
    outputs = []
    for t in range(x.size(1)):
        h, c = cell(x[:, t], (h, c))
        outputs.append(h)
    return torch.stack(outputs, 1), (h, c), t


@style(lambda: (numbers(B, H, T, 5), numbers(B, H, T, 5), numbers(B, T, 5)))
def selective_scan(decay, drive, readout):
    state, outputs = decay.new_zeros(B, H, 5), []
    for i in range(decay.shape[2]):
        state = decay[:, :, i].sigmoid() * state + drive[:, :, i]
        outputs.append(torch.matmul(state, readout[:, i, :].unsqueeze(-1))[:, :, 0])
    return torch.stack(outputs, dim=-1), state


@style(lambda: (numbers(H), numbers(B, T, H), numbers(B, T, H)))
def weighted_average(rate, key, value):
    out = torch.zeros_like(key)
    top, bottom, largest = torch.zeros_like(key[:, 0]), torch.zeros_like(key[:, 0]), torch.zeros_like(key[:, 0]) - 1e30
    for at in range(key.size(1)):
        k = key[:, at]
        new = torch.maximum(largest - rate.exp(), k)
        old, now = torch.exp(largest - rate.exp() - new), torch.exp(k - new)
        top, bottom, largest = old * top + now * value[:, at], old * bottom + now, new
        out[:, at] = (top / bottom).to(out.dtype)
    return out, [top, bottom, largest]


@style(lambda: (*[numbers(B, 2, T, H) for _ in range(3)], numbers(B, 2, T)))
def delta_rule(query, key, value, gate):
    memory, out = value.new_zeros(B, 2, H, H), torch.zeros_like(value)
    for i in range(query.shape[2]):
        q, k, v = query[:, :, i], F.normalize(key[:, :, i], dim=-1), value[:, :, i]
        memory = memory * gate[:, :, i].sigmoid()[..., None, None]
        memory = memory + k.unsqueeze(-1) * (v - (memory * k.unsqueeze(-1)).sum(-2)).unsqueeze(-2)
        out[:, :, i] = (memory * q.unsqueeze(-1)).sum(-2)
    return out, memory


@style(lambda: (nn.Parameter(torch.randn(B, B)), numbers(T, B, B), torch.rand(T, B) < 0.7))
def chain_normaliser(moves, scores, mask):
    total = scores[0] * 1
    for i in range(1, len(scores)):
        new = torch.logsumexp(total.unsqueeze(2) + moves + scores[i].unsqueeze(1), dim=1)
        total = torch.where(mask[i].unsqueeze(1), new, total)
    total += 1
    return total.logsumexp(1)


@style(lambda: (nn.Parameter(torch.randn(H)), numbers(T, B, H), torch.randint(H, (T, B))))
def chain_score(prior, scores, tags):
    size, rows = tags.shape[1], torch.arange(B)
    total = prior[tags[0]]
    for i in range(1, len(scores)):
        total += scores[i, torch.arange(size), tags[i]] * prior[tags[i - 1]]
        total += scores[i - 1, rows, tags[i]]
    return total


@style(lambda: (numbers(2, B, T, 1), (torch.rand(2, B, T, 1) < 0.8).int()))
def advantages(delta, alive):
    advantage, later, discount = torch.empty_like(delta), 0, 0.9 * alive
    for t in reversed(range(delta.shape[-2])):
        later = advantage[..., t, :] = delta[..., t, :] + later * discount[..., t, :]
    return advantage


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        if v.requires_grad:
            ctx.save_for_backward(v)
        return (v > 0).to(v.dtype)

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (1 + ctx.saved_tensors[0].abs()) ** 2


class Neuron(nn.Module):
    def __init__(self, is_buffer):
        super().__init__()
        self.register_buffer("v", torch.zeros(0)) if is_buffer else setattr(self, "v", 0.0)

    def forward(self, current):
        if isinstance(self.v, float) or self.v.shape != current.shape:
            self.v = torch.zeros_like(current)
        self.v = 0.9 * self.v + current
        spikes = Spike.apply(self.v - 0.5)
        self.v = self.v - spikes
        return spikes


@style(lambda: (nn.Sequential(nn.Linear(H, 5), Neuron(True), nn.Linear(5, 2), Neuron(False)), numbers(B, H)))
def spiking(net, image):
    rate = 0.0
    for _ in range(T):
        rate += net(image)
    return rate / T


@style(lambda: (numbers(T, B, 2), {name: numbers(T, B, H) for name in ("melt", "seep")}, numbers(B, H)))
def catchment(forcing, parameters, capacity):
    flows = {name: forcing.new_zeros(T, B, H) for name in ("snow", "runoff")}
    storage, totals = forcing.new_zeros(T + 1, B, H), forcing.new_ones(T, B)
    snow = forcing.new_zeros(B, H)
    for t in range(T):
        now = {}
        for name in parameters:
            now[name] = parameters[name][t].sigmoid()
        snow = (snow + forcing[t, :, 0:1].abs()) * now["melt"]
        runoff = torch.clamp(storage[t] + snow - capacity, min=0) * now["seep"]
        storage[t + 1] = storage[t] + snow - runoff
        flows["snow"][t], flows["runoff"][t, :, :] = snow, runoff
        totals[t] += runoff.mean(-1)
    return flows, storage, totals


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.calls = nn.Linear(H, H), 0

    def forward(self, t, y):
        self.calls += 1
        return torch.tanh(self.linear(y)) * torch.cos(t)


@style(lambda: (Field(), numbers(B, H), torch.linspace(0, 1, T)))
def runge_kutta(f, y, grid):
    path = [y]
    for t0, t1 in zip(grid[:-1], grid[1:]):  # noqa: RUF007
        dt, y = t1 - t0, path[-1]
        k1 = f(t0, y)
        k2 = f(t0 + dt / 2, y + dt * k1 / 2)
        path.append(y + dt * k2)
    return torch.stack(path)


@style(lambda: (numbers(9), numbers(T), numbers(9)))
def wave(u, source, speed):
    before, heard = u, []
    for t in range(len(source)):
        curvature = F.pad(u[2:] - 2 * u[1:-1] + u[:-2], (1, 1))
        before, u = u, 2 * u - before + 0.1 * speed * curvature
        u[4] += source[t]
        heard.append(u[7])
    return torch.stack(heard), u, before


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.cell, self.head = nn.Embedding(5, H), nn.GRUCell(H, H), nn.Linear(H, 5)


@style(lambda: (Decoder(), numbers(B, H), torch.tensor([3, 21, 9])))
def greedy(model, h, budget):
    token, done, tokens = torch.zeros(B, dtype=torch.long), torch.zeros(B, dtype=torch.bool), []
    for t in range(40):
        h = model.cell(model.embed(token), h)
        token = model.head(h).argmax(-1)
        tokens.append(token)
        done |= budget <= t
        if done.all():
            break
    else:
        return None
    return torch.stack(tokens, 1), h, done, t


@style(lambda: (nn.ModuleList(nn.GRUCell(H, H) for _ in range(2)), numbers(B, T, H)))
def layers_within_steps(cells, x):
    states, outputs = [x.new_zeros(B, H)] * 2, []
    for x_t in x.unbind(1):
        for layer in range(len(cells)):
            x_t = states[layer] = cells[layer](x_t, states[layer])
        outputs += [x_t.unsqueeze(1)]
    return torch.cat(outputs, 1), states


@style(lambda: (nn.ModuleList(nn.GRUCell(H, H) for _ in range(2)), numbers(T, B, H)))
def steps_within_layers(cells, x):
    for layer in range(len(cells)):
        h, outputs = x.new_zeros(B, H), []
        for x_t in x.split(1):
            h = cells[layer](x_t[0], h)
            outputs.append(h[None])
        x = torch.cat(outputs)
    return x


@style(lambda: (numbers(H, H), numbers(T, H, B)))
def batch_last(weight, x):
    h, clock, history = x.new_zeros(H, B), 0.5, []
    for i, x_t in enumerate(x, 1):
        h = torch.tanh(weight @ h + x_t * clock) / i
        clock *= 0.9
        history.insert(0, {"h": h, "step": i})
    return history, clock


@style(lambda: (numbers(B, T + 1, H), numbers(B, 5, H)))
def first_and_last(x, memory):
    out = x.new_zeros(B, T, H)
    for t in range(T):
        if t == 0:
            h = x[:, 0]
        else:
            attention = torch.bmm(memory, out[:, t - 1, :, None].clone()).softmax(1)
            h = (attention * memory).sum(1) + x[:, t : t + 2].mean(1)
        if t == T - 1:
            h = 2 * h
        out[:, t : t + 1] = h[:, None]
    return out


@style(lambda: (numbers(B, H), numbers(T, B, H), numbers(H)))
def reusing_its_tensors(start, drive, offset):
    h, x, offset = (start := start * 1), drive * 1, offset * 1
    for row in x:
        h = torch.tanh(h + row + offset)
    start += 1
    offset[0] = 0
    return h, x.zero_()


@style(lambda: (nn.Linear(H, H), numbers(T, B, H)))
def summed_loss(layer, x):
    h, loss = x[0], 0
    for t in range(T - 1):
        h = torch.tanh(layer(h) + x[t])
        loss += F.mse_loss(h, x[t + 1])
    return loss


@style(lambda: (numbers(B, T), numbers(B, 3)))
def ring_buffer_in_place(x, start):
    line, outputs, position = start.clone(), [], 0
    for t in range(T):
        y = x[:, t] + 0.5 * line[:, (position - 2) % 3]
        line[:, position] = y
        position = (position + 1) % 3
        outputs.append(y)
    return torch.stack(outputs, 1), line


@style(lambda: (numbers(B, 12, H), numbers(12, B, H), numbers(B, H, 12)))
def over_pieces(x, y, z):
    h, outputs = x.new_zeros(B, H), []
    for t, (a, b, c) in enumerate(zip(x.unbind(1), torch.unbind(y), z.split(1, dim=-1))):
        h = torch.tanh(h * a + b * t + c[..., 0])
        outputs.append(h)
    for a in reversed(x.unbind(dim=-2)):
        h = h * a.cos()
    return torch.stack(outputs), h, a, c


@style(lambda: (numbers(T, B, H), numbers(B, H)))
def synaptic_delays(spikes, v):
    arriving = torch.zeros(B, 3, H)
    for t in range(T):
        v = 0.5 * v + arriving[:, t % 3]
        arriving[:, t % 3] = 0
        arriving[:, (t + 2) % 3] += spikes[t] * v.tanh()
    return v, arriving


@style(lambda: (numbers(T, B), numbers(B)))
def returns_at_the_front(rewards, last):
    returns = [last]
    for reward in reversed(rewards):
        returns.insert(0, reward + 0.9 * returns[0])
    return torch.stack(returns)
