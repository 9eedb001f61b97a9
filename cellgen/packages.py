"""Generated packages on disk: imported from the cache, or written out for use without cellgen."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import json
import keyword
import linecache
import os
import shutil
import sys
import tempfile
import threading
import weakref
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from . import runtime
from .errors import CellError
from .ir.cell import TracedCell
from .ir.graph import ancestors
from .ir.stored import restore, store, upgrade, without_source
from .runtime import CompiledCell, cache
from .runtime.calls.chunking import CHUNK_STEPS
from .runtime.imports import whole_imports
from .runtime.signature import IN_PLACE

_MANIFEST = ".cellgen-files"
_loaded: dict[str, weakref.ref[CompiledCell]] = {}  # a package stays imported for as long as its cell is alive
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child would wait for ever for a lock that another thread held at the fork
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def load(cell: TracedCell) -> CompiledCell:
    return load_stored(store(cell))


def load_stored(stored: dict[str, Any]) -> CompiledCell:
    """Pickled layers and exported programs name this function, so it keeps its place and its meaning."""
    stored = upgrade(stored)
    name = _name_of(stored)
    with _lock:
        compiled = _loaded[name]() if name in _loaded else None
        if compiled is None:
            _forget({name, *(other for other, cell in _loaded.items() if cell() is None)})
            compiled = cache.load(name, functools.partial(_fill, stored), functools.partial(_import, name))
            compiled.recipe = load_stored, (stored,)
            compiled.equations = without_source(stored)
            compiled.restore_files = functools.partial(_restore_files, name, stored)
            compiled.load_part = functools.partial(_load_part, stored)
            _loaded[name] = weakref.ref(compiled)
            _loaded.setdefault(_name_of(compiled.equations), _loaded[name])  # so that loading a copy compiles nothing
    return compiled


@whole_imports()
def _load_part(stored: dict[str, Any], name: str) -> CompiledCell:
    """A part of a cell is compiled only when a call needs it."""
    from .passes.graph.in_place import in_place_cell
    from .passes.linear.parts import split

    return load(in_place_cell(restore(stored)) if name == IN_PLACE else split(restore(stored)).part(name))


def _name_of(stored: dict[str, Any]) -> str:
    return "cellgen_" + hashlib.sha256(json.dumps([_compiler_digest(), stored]).encode()).hexdigest()[:24]


def write(cell: TracedCell, parent: Path) -> Path:
    """Writes the package `parent/<cell>`, whole or not at all. It replaces only files that it wrote itself."""
    if not cell.name.isidentifier() or keyword.iskeyword(cell.name):
        raise CellError(f"{cell.name!r} cannot name a package. Define the cell with def")
    for node in ancestors(cell.roots):
        name = node.attrs["name"] if node.op == "param" else None
        if any(p.name == name and p.init == ("custom",) for p in cell.parameters):
            raise CellError(
                f"the init of {name!r} is a tensor or a function of your own, which cannot be written into a "
                "package. Use a number, a tuple or a function of torch.nn.init, or set it after construction",
                *(node.location or ()),
            )
    files = {name: text.encode() for name, text in _with_parts(store(cell)).items()}
    root = Path(runtime.__file__).parent
    files |= {f"_runtime/{path.relative_to(root).as_posix()}": path.read_bytes() for path in _sources(root)}
    files[_MANIFEST] = "".join(f"{name}\n" for name in sorted(files)).encode()

    target = parent / cell.name
    foreign = _foreign_files(target)
    if clashes := sorted(set(foreign) & set(files)):
        raise FileExistsError(f"{target / clashes[0]} was not written by cellgen. Move it, or choose another folder")
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".cellgen-", dir=parent) as scratch:
        draft, old = Path(scratch) / "new", Path(scratch) / "old"
        for name in (*files, *foreign):
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            if name in files:
                (draft / name).write_bytes(files[name])
            else:
                shutil.copy2(target / name, draft / name, follow_symlinks=False)
        if target.exists():
            target.rename(old)
        try:
            draft.rename(target)
        except BaseException:
            if old.exists():
                old.rename(target)
            raise
    return target


def _with_parts(stored: dict[str, Any]) -> dict[str, str]:
    """A cell's files, and a package for each part that a call may ask for, as it will have no compiler."""
    from .passes.graph.in_place import find_tables, in_place_cell
    from .passes.linear.parts import all_parts

    files, cell = _generate(stored), restore(stored)
    in_place = [(IN_PLACE, in_place_cell(cell), False)] if find_tables(cell) else []
    for name, part, may_split in (*all_parts(cell, CHUNK_STEPS), *in_place):
        own = (_with_parts if may_split else _generate)(store(part)) | {"__init__.py": ""}
        files |= {f"_{name}/{path}": text for path, text in own.items()}
    return files


def _foreign_files(package: Path) -> list[str]:
    if package.is_symlink() or package.is_file():
        raise FileExistsError(f"{package} is a file or a link, not a package that cellgen wrote. Choose another folder")
    manifest = package / _MANIFEST
    ours = {_MANIFEST, *manifest.read_text().splitlines()} if manifest.exists() else set()
    found = (path.relative_to(package) for path in package.rglob("*") if path.is_symlink() or path.is_file())
    return [path.as_posix() for path in found if path.as_posix() not in ours and "__pycache__" not in path.parts]


@whole_imports()
def _generate(stored: dict[str, Any]) -> dict[str, str]:
    from .compiler import generate  # slow to import, and a warm cache does not need it

    return generate(restore(stored))


def _fill(stored: dict[str, Any], folder: Path) -> None:
    for file, text in _generate(stored).items():
        (folder / file).write_bytes(text.encode())
    (folder / "__pycache__").touch()  # a file of this name keeps out bytecode, which the checksum would not cover


def _restore_files(name: str, stored: dict[str, Any]) -> None:
    """Before a late import: the entry may have been cleared or damaged since the package was loaded."""
    folder = str(cache.entry(name, functools.partial(_fill, stored)))
    sys.modules[name].__path__ = [folder]
    sys.path_importer_cache.pop(folder, None)


def _import(name: str, folder: Path) -> CompiledCell:
    spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # The package shares cellgen's runtime instead of having a copy, so that their classes are the same.
    sys.modules[f"{name}._runtime"] = module._runtime = runtime  # type: ignore[attr-defined]
    try:
        spec.loader.exec_module(module)
    except BaseException:
        _forget({name})
        raise
    compiled: CompiledCell = vars(sys.modules[f"{name}.cell"]).pop("CELL")  # or `sys.modules` would keep it alive
    return compiled


def _forget(names: Collection[str]) -> None:
    """Undoes the import of these packages, whole or begun."""
    for name in names:
        _loaded.pop(name, None)
        for folder in getattr(sys.modules.get(name), "__path__", ()):
            sys.path_importer_cache.pop(folder, None)  # it may remember that the folder was missing
        for path in [path for path in list(sys.modules) if path.partition(".")[0] == name]:
            module = sys.modules.pop(path, None)
            linecache.cache.pop(getattr(module, "__file__", ""), None)  # Triton reads its kernels' text


def _sources(root: Path) -> Iterator[Path]:
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = sorted(name for name in subfolders if name != "__pycache__")
        yield from (Path(folder, name) for name in sorted(names) if name.endswith((".py", ".j2", ".c", ".h")))


@functools.cache
def _compiler_digest() -> str:
    package = Path(__file__).parent
    folders = [package / name for name in ("ir", "passes", "backends", "runtime")]
    folders += map(Path, importlib.import_module(".templates", __package__).__path__)
    paths = [package / "compiler.py", *(path for folder in folders for path in _sources(folder))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
