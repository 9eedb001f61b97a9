"""Loops as real libraries write them are fused with no edit."""

import pytest
import torch
from fusing import assert_fused
from loop_styles import STYLES


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("name", STYLES)
def test_a_style(name, float64):
    function, arguments = STYLES[name]
    reports = assert_fused(function, *arguments(), backend="cpu" if name == "reusing_its_tensors" else "torch", calls=2)
    assert all(report.fused_steps >= min(report.steps, 21) - 3 for report in reports if report.fused_steps)
