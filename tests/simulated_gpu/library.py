"""Builds `device.cpp` once for each torch and compiler, and loads it. Nothing here may import torch."""

import ctypes
import hashlib
import importlib.util
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCE = Path(__file__).with_name("device.cpp")
BUILDS = SOURCE.parents[2] / "build" / "simulated_gpu"


class Unsupported(Exception):
    pass


def load():
    if "torch" in sys.modules:
        raise RuntimeError("the simulated GPU must start before torch is imported")
    torch = Path(importlib.util.find_spec("torch").origin).parent
    about, compiler = runpy.run_path(torch / "version.py"), shutil.which(os.environ.get("CXX", "c++"))
    if about["cuda"] or about.get("hip") or about.get("xpu"):
        raise Unsupported(f"the simulated GPU needs a CPU build of torch, and {about['__version__']} is not one")
    if sys.platform != "linux" or importlib.util.find_spec("triton") is None:
        raise Unsupported("the simulated GPU needs Linux and Triton")
    if compiler is None:
        raise Unsupported("the simulated GPU needs a C++ compiler")
    identity = repr((SOURCE.read_text(), str(torch), about["__version__"], about["git_version"], compiler))
    library = BUILDS / f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}.so"
    if not library.exists():
        _build(compiler, torch, library)
    ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


def _build(compiler, torch, library):
    BUILDS.mkdir(parents=True, exist_ok=True)
    flags = ["-std=c++20", "-O0", "-shared", "-fPIC", f"-I{torch / 'include'}"]
    links = [f"-L{torch / 'lib'}", f"-Wl,-rpath,{torch / 'lib'}", "-lc10", "-ltorch_cpu"]
    with tempfile.TemporaryDirectory(dir=BUILDS) as folder:  # another process may be building too
        draft = Path(folder, library.name)
        subprocess.run([compiler, *flags, SOURCE, *links, "-o", draft], check=True)
        draft.replace(library)
