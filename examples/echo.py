"""Fit the delay, gain and damping of the feedback echo that turns one recording into another."""

from __future__ import annotations

import itertools
import wave
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from training import parser_for, train

from cellgen import scan

SHORTEST = 0.005  # seconds: a likeness at less than this is the sound's own
State = tuple[Tensor, Tensor, Tensor]


class Echo(nn.Module):
    """The output is the input, plus the output of `delay` samples ago through a low-pass filter."""

    def __init__(self, delay: float, gain: float, damping: float, backend: str) -> None:
        super().__init__()
        self.delay = nn.Parameter(torch.tensor(delay, dtype=torch.float64))  # float32 would lose small updates
        self.logits = nn.Parameter(torch.tensor([gain, damping]).logit())  # so that the feedback stays below 1
        self.capacity, self.backend = 2 ** int(delay + 64).bit_length(), backend

    def forward(self, dry: Tensor) -> Tensor:
        gain, damping = self.logits.sigmoid()
        whole, fraction = self.delay.detach().long().view(1), self.delay.frac().float()
        capacity = self.capacity

        def step(state: State, x: Tensor) -> tuple[State, Tensor]:
            line, at, filtered = state
            newer, older = (line.gather(1, (at - whole - back) % capacity) for back in (0, 1))
            filtered = torch.lerp(torch.lerp(newer, older, fraction), filtered, damping)
            y = x + gain * filtered
            return (line.scatter(1, at, y), (at + 1) % capacity, filtered), y

        start = (dry.new_zeros(1, capacity), dry.new_zeros(1, 1, dtype=torch.long), dry.new_zeros(1, 1))
        wet: Tensor = scan(step, start, dry.view(-1, 1, 1), backend=self.backend)[1]
        return wet.flatten()


def first_guess(dry: Tensor, wet: Tensor, rate: int) -> int:
    """The peak of the cross-correlation with what was added, whitened so that a held note does not pass for an echo."""
    size, shortest = 2 * len(dry), max(2, int(SHORTEST * rate))
    added, source = torch.fft.rfft(wet - dry, size), torch.fft.rfft(dry, size)
    power = source.abs() ** 2
    response = torch.fft.irfft(added * source.conj() / (power + 0.01 * power.mean()), size)
    return shortest + int(response[shortest : len(dry) // 2].argmax())


def read_wav(path: Path, seconds: float) -> tuple[Tensor, int]:
    """The start of the file as mono, and its sample rate."""
    try:
        with wave.open(str(path)) as file:
            width, channels, rate = file.getsampwidth(), file.getnchannels(), file.getframerate()
            data = file.readframes(int(seconds * rate))
    except (OSError, EOFError, wave.Error) as cause:
        raise SystemExit(f"cannot read {path} as a PCM WAV file: {str(cause) or 'it is cut short'}") from None
    frames = len(data) // (width * channels)
    if width == 1 or frames < max(16, 8 * SHORTEST * rate):
        raise SystemExit(f"{path} must have 16 bits or more, and last at least {8 * SHORTEST} s")
    parts = torch.frombuffer(bytearray(data), dtype=torch.uint8, count=frames * channels * width).view(-1, width)
    samples = parts[:, -2:].contiguous().view(torch.int16).view(frames, channels) / 2**15  # the top 16 bits
    if not samples.mean(1).any():
        raise SystemExit(f"{path} is silent for its first {seconds} s")
    return samples.mean(1), rate


def write_wav(path: Path, samples: Tensor, rate: int) -> None:
    scaled = samples / samples.abs().max().clamp(min=1) * (2**15 - 1)
    path.parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(bytes(scaled.round().short().view(torch.uint8).tolist()))


def plucks(seconds: float, rate: int = 8000) -> tuple[Tensor, int]:
    time = torch.arange(int(seconds * rate)) / rate
    noise = torch.randn(len(time), generator=torch.Generator().manual_seed(0))
    return 0.2 * torch.exp(-20 * (time % 0.37)) * (torch.sin(2000 * time) + 0.3 * noise), rate


def main(arguments: Sequence[str] | None = None) -> dict[str, float]:
    parser = parser_for(__doc__, None, steps=150, hidden=None)
    parser.add_argument("file", nargs="?", type=Path, help="a WAV file with no echo (default: synthetic plucks)")
    parser.add_argument("--wet", type=Path, help="the same with an echo (default: add one)")
    parser.add_argument("--out", type=Path, help="write the first file here, with the fitted echo")
    parser.add_argument("--seconds", type=float, default=2, help="how much to read (default: %(default)s)")
    options = parser.parse_args(arguments)
    dry, rate = read_wav(options.file, options.seconds) if options.file else plucks(options.seconds)
    if options.wet:
        wet, its_rate = read_wav(options.wet, options.seconds)
        if its_rate != rate:
            raise SystemExit(f"the recordings have different sample rates, {rate} and {its_rate}")
        dry, wet = dry[: len(wet)].to(options.device), wet[: len(dry)].to(options.device)
    else:
        dry, delay = dry.to(options.device), len(dry) // 8 + 0.3
        wet = Echo(delay, 0.6, 0.3, options.backend).to(options.device)(dry).detach()
        print(f"added: delay {1000 * delay / rate:.3f} ms, gain 0.600, damping 0.300")

    # The filter delays the peak, so the fit starts just before it.
    model = Echo(first_guess(dry, wet, rate) - 0.25, 0.3, 0.5, options.backend).to(options.device)
    power = wet.square().mean()
    losses = train(
        "echo", model, lambda x: (model(x) - wet).square().mean() / power, itertools.repeat(dry), options.steps, 0.1
    )
    delay, (gain, damping) = model.delay.item(), model.logits.sigmoid().tolist()
    print(f"found: delay {1000 * delay / rate:.3f} ms, gain {gain:.3f}, damping {damping:.3f}")
    print(f"the error has {losses[-1]:.2%} of the echoed recording's power")
    if options.out:
        write_wav(options.out, model(dry).detach().cpu(), rate)
    return {"delay": delay, "gain": gain, "damping": damping}


if __name__ == "__main__":
    main()
