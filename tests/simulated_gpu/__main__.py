"""`python tests/simulated_gpu SCRIPT [ARGUMENTS]` runs a script with the simulated device as `cuda`."""

import runpy
import sys
from pathlib import Path

if len(sys.argv) < 2:
    sys.exit(__doc__)
del sys.argv[0]
sys.path[:1] = [str(Path(sys.argv[0]).resolve().parent), str(Path(__file__).resolve().parent.parent)]

import simulated_gpu  # noqa: E402

try:
    simulated_gpu.start()
except simulated_gpu.Unsupported as reason:
    sys.exit(str(reason))
runpy.run_path(sys.argv[0], run_name="__main__")
