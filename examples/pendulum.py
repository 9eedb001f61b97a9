"""Finds gravity, friction and air drag from noisy angles of driven pendulums, by gradients through their simulation.

A step is the Runge-Kutta method in plain PyTorch, on two numbers for each pendulum, and `fuse` compiles its loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from training import parser_for, train

from cellgen import fuse

TRUE = {"gravity": 9.81, "friction": 0.2, "drag": 0.05}
GUESS = {"gravity": 4.0, "friction": 0.5, "drag": 0.2}
DT, STEPS = 0.05, 200
NOISE = 0.05  # in a measured angle, in radians


class Trial(NamedTuple):
    start: Tensor  # [B, 2]: angle and speed
    torque: Tensor  # [T, B]
    length: Tensor  # [B]


class Pendulum(nn.Module):
    def __init__(self, constants: dict[str, float]) -> None:
        super().__init__()
        self.logs = nn.Parameter(torch.tensor(list(constants.values())).log())  # so that they stay positive

    def slope(self, state: Tensor, torque: Tensor, length: Tensor) -> Tensor:
        (angle, speed), (gravity, friction, drag) = state.unbind(-1), self.logs.exp()
        return torch.stack(
            [speed, torque - gravity / length * angle.sin() - (friction + drag * speed.abs()) * speed], -1
        )

    @fuse
    def forward(self, trial: Trial) -> Tensor:
        """The angle after each step."""
        state, torques, length = trial
        angles = []
        for torque in torques:
            a = self.slope(state, torque, length)
            b = self.slope(state + DT / 2 * a, torque, length)
            c = self.slope(state + DT / 2 * b, torque, length)
            d = self.slope(state + DT * c, torque, length)
            state = state + DT / 6 * (a + 2 * b + 2 * c + d)
            angles.append(state[:, 0])
        return torch.stack(angles)


def new_trial(batch: int, device: str) -> Trial:
    start, torque, length = 3 * torch.rand(batch, 2) - 1.5, 2 * torch.randn(STEPS, batch), 0.5 + torch.rand(batch)
    return Trial(start.to(device), torque.to(device), length.to(device))


def main(arguments: Sequence[str] | None = None) -> dict[str, float]:
    options = parser_for(__doc__, None, steps=300, hidden=None).parse_args(arguments)
    fuse(Pendulum, backend=options.backend)  # in place of the decorator's default
    torch.manual_seed(0)
    world, model = (Pendulum(constants).to(options.device) for constants in (TRUE, GUESS))
    seen, held_out = new_trial(32, options.device), new_trial(32, options.device)
    angles = world(seen).detach()
    measured = angles + NOISE * torch.randn_like(angles)

    def loss_of(steps: int) -> Tensor:
        return mse_loss(model(seen._replace(torque=seen.torque[:steps])), measured[:steps])

    # With the wrong period a long swing is out of phase, and its gradient misleads. A new T compiles nothing.
    horizons = torch.linspace(10, 2 * STEPS, options.steps).clamp(max=STEPS).long().tolist()
    train("pendulum", model, loss_of, horizons, options.steps, rate=0.1)
    with torch.no_grad():
        found, error = dict(zip(TRUE, model.logs.exp().tolist())), mse_loss(model(held_out), world(held_out)).sqrt()
    for name, value in found.items():
        print(f"{name}: {value:.3f}, from a guess of {GUESS[name]}; the truth is {TRUE[name]}")
    print(f"New pendulums are predicted for {DT * STEPS:.0f} s with an error of {error:.4f} radians")
    return found | {"error": float(error)}


if __name__ == "__main__":
    main()
