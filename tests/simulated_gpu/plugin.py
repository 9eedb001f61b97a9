"""`pytest -p simulated_gpu.plugin -m gpu` runs the tests marked `gpu` on the simulated device."""

import pytest

from . import Unsupported, start

try:
    start()  # now, since conftest.py imports torch
    OBSTACLE = None
except Unsupported as reason:
    OBSTACLE = str(reason)


def pytest_report_header():
    return OBSTACLE or "cuda:0 is simulated"


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if OBSTACLE:
        pytest.skip(OBSTACLE)
    if item.get_closest_marker("card"):
        pytest.skip("needs a real card")
