"""The cache under faults, and the bounds on what long use keeps."""

import errno
import gc
import itertools
import os
import pickle
import shlex
import stat
import sys
import tempfile
import threading
import time
import weakref
from pathlib import Path

import pytest
import torch

from cellgen import BackendError, Input, State, cell, packages
from cellgen.runtime import cache, signature
from cellgen.runtime.c import build as c_build
from cellgen.runtime.c import memory
from cellgen.runtime.calls import unused

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions and fork")

NUMBERS = itertools.count(2)

# Forking spares each process the import of torch.
PRELUDE = """
import multiprocessing, os, shutil, signal, sys, warnings, torch
import cellgen.compiler
from cellgen.runtime import cache
from cellgen.specs import min_gru
warnings.simplefilter("error", RuntimeWarning)
fork = multiprocessing.get_context("fork")

def work():
    rnn, x = min_gru(2, 3, backend="cpu"), torch.randn(4, 2, 2)
    found = rnn(x)
    rnn.backend = "torch"
    torch.testing.assert_close(found, rnn(x))

def exit_codes(*targets):
    processes = [fork.Process(target=target) for target in targets]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]
"""


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("CELLGEN_CACHE_DIR", str(tmp_path / "cache"))
    cache._stand_in.cache_clear()
    yield cache.location()
    cache._stand_in.cache_clear()


def fill(folder):
    (folder / "code").write_text("ours")


def never(folder):
    pytest.fail("built again")


def unseen_layer(backend):
    """A layer that this process has not loaded, and what it gives for one step of ones."""
    number = next(NUMBERS) + 0.25

    @cell
    def scaled(x: Input, h: State):
        return h + number * x

    return scaled(1, 1, backend=backend), number


def test_many_processes_a_kill_and_truncated_files(run_python):
    script = """
def killed_after(builds):
    def target():
        digest, left = cache._digest, [builds]
        def digest_or_die(folder):
            if folder.name == "new" and not left[0]:
                os.kill(os.getpid(), signal.SIGKILL)
            left[0] -= folder.name == "new"
            return digest(folder)
        cache._digest = digest_or_die
        work()
    return target

print(exit_codes(killed_after(0)), len(list(cache.entries())))
print(exit_codes(killed_after(1)), len(list(cache.entries())))
shutil.rmtree(next(cache.entries())[0])
leftovers = set(cache.location().glob(".*"))
print(exit_codes(*[work] * 4), set(cache.location().glob(".*")) == leftovers)
for folder, _ in cache.entries():
    for file in folder.iterdir():
        if file.name != "checksum":
            os.truncate(file, file.stat().st_size // 2)
print(exit_codes(work, work))
"""
    assert run_python(PRELUDE + script).splitlines() == [
        "[-9] 0",
        "[-9] 1",
        "[0, 0, 0, 0] True",
        "[0, 0]",
    ]


def test_forked_data_loader_workers_do_not_hang(run_python):
    script = """
import threading, time
from cellgen import Forest, packages

torch.set_num_threads(2)
rnn, x = min_gru(64, 64, backend="cpu"), torch.randn(50, 64, 64)
expected = rnn(x)[0].detach()  # the parent's thread pool now exists, and a child inherits none of its threads

def collate(trees):
    min_gru(2, 3)
    return Forest.batch([Forest.from_parents([tree]) for tree in trees]), rnn(x)[0].detach()

def build_slowly():
    with packages._lock:
        started.set()
        time.sleep(0.3)

started = threading.Event()
threading.Thread(target=build_slowly).start()
started.wait()
options = {"batch_size": 2, "num_workers": 2, "timeout": 100, "multiprocessing_context": fork}
for forest, found in torch.utils.data.DataLoader([[-1], [1, -1]] * 2, collate_fn=collate, **options):
    print(forest.num_nodes, torch.allclose(found, expected, atol=1e-5))
"""
    assert run_python(PRELUDE + script).splitlines() == ["3 True"] * 2


def test_an_entry_is_built_once_and_is_private(root):
    folder = cache.entry("a", fill)
    assert cache.entry("a", never) == folder == root / "a"
    assert [stat.S_IMODE(path.stat().st_mode) for path in (root, folder)] == [0o700, 0o700]
    assert [path for path, _ in cache.entries()] == [folder]
    cache.clear()
    assert not list(cache.entries()) and root.parent.exists()


def test_threads_that_build_one_entry_together_all_get_it(root):
    barrier, found = threading.Barrier(4), []

    def build(folder):
        fill(folder)
        barrier.wait(60)

    workers = [threading.Thread(target=lambda: found.append(cache.entry("a", build))) for _ in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert found == [root / "a"] * 4 and list(root.iterdir()) == [root / "a"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: (folder / "code").write_text("ou"),
        lambda folder: (folder / "code").unlink(),
        lambda folder: (folder / "checksum").write_text(""),
        lambda folder: (folder / "planted.py").touch(),
        lambda folder: folder.chmod(0o777),
    ],
    ids=["truncated", "missing", "no checksum", "extra file", "open to others"],
)
def test_a_damaged_entry_is_built_again(damage):
    damage(cache.entry("a", fill))
    builds = []
    folder = cache.entry("a", lambda folder: builds.append(fill(folder)))
    assert len(builds) == 1 and (folder / "code").read_text() == "ours"
    assert sorted(path.name for path in folder.iterdir()) == ["checksum", "code"]


def test_a_failed_build_leaves_nothing_and_old_leftovers_are_swept(root):
    with pytest.raises(ZeroDivisionError):
        cache.entry("a", lambda folder: (fill(folder), 1 / 0))
    assert not list(root.iterdir())
    for name in (".building-old", ".building-running"):
        (root / name).mkdir()
    os.utime(root / ".building-old", (0, 0))
    cache.entry("a", fill)
    assert sorted(path.name for path in root.iterdir()) == [".building-running", "a"]


@pytest.mark.parametrize("fault", ["open root", "group's root", "open parent", "another's root", "linked root"])
def test_code_is_never_taken_from_a_folder_that_others_can_write(root, monkeypatch, fault):
    cache.entry("a", lambda folder: (folder / "code").write_text("theirs"))
    if fault == "another's root":
        monkeypatch.setattr(cache, "_user", lambda: os.geteuid() + 1)
        root = root.rename(cache.location())
    elif fault == "linked root":
        root.symlink_to(root.rename(root.with_name("elsewhere")))
    else:
        (root.parent if fault == "open parent" else root).chmod(0o770 if fault == "group's root" else 0o777)
    with pytest.warns(RuntimeWarning, match="others can write.*CELLGEN_CACHE_DIR"):
        folder = cache.entry("a", fill)
    assert (folder / "code").read_text() == "ours" and root not in folder.parents


def test_a_shared_folder_with_the_sticky_bit_is_safe(root):
    root.parent.mkdir()
    root.parent.chmod(0o1777)
    assert cache.entry("a", fill) == root / "a"


def refuse_writes(monkeypatch, below, code):
    """Mocked, since permissions do not bind root."""
    write = Path.write_text

    def write_text(path, *args, **keywords):
        if below in path.parents:
            raise OSError(code, os.strerror(code))
        return write(path, *args, **keywords)

    monkeypatch.setattr(Path, "write_text", write_text)


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC], ids=["read-only", "full"])
def test_a_cache_that_cannot_be_written_warns_once_and_layers_work(root, monkeypatch, code):
    warm = cache.entry("a", fill)
    refuse_writes(monkeypatch, root, code)
    assert cache.entry("a", never) == warm
    with pytest.warns(RuntimeWarning, match=os.strerror(code)) as caught:
        rnn, expected = unseen_layer("cpu")
        assert rnn(torch.ones(1, 1))[0].item() == expected
    assert len(caught) == 1 and list(root.iterdir()) == [warm]


def test_with_nowhere_to_write_the_error_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    refuse_writes(monkeypatch, tmp_path, errno.ENOSPC)
    with pytest.warns(RuntimeWarning), pytest.raises(BackendError, match=r"No space left.*CELLGEN_CACHE_DIR"):
        unseen_layer("cpu")


def test_clearing_the_cache_under_a_live_layer(backend, device):
    rnn, expected = unseen_layer(backend)
    cache.clear()
    assert rnn.to(device)(torch.ones(1, 1, device=device))[0].item() == expected


ANSWER = b'__attribute__((visibility("default"))) int answer(void) { return 42; }'


@pytest.mark.parametrize("order", ["{clear}; {compile}", "{compile}; {clear}"], ids=["before", "after"])
def test_a_relative_compiler_while_the_cache_is_cleared(root, tmp_path, monkeypatch, order):
    clear = f"if [ ! -e cleared ]; then touch cleared; rm -r {shlex.quote(str(root))}; fi"
    compile_ = f'{shlex.join(c_build.find_compiler())} "$@" || exit'
    (tmp_path / "cc").write_text(f"#!/bin/sh\n{order.format(clear=clear, compile=compile_)}\n")
    (tmp_path / "cc").chmod(0o755)
    (tmp_path / "empty.h").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CC", "./cc -include empty.h")
    library = c_build._load("kernels", ANSWER, c_build.find_compiler(), [["-shared", "-fPIC"]])
    assert library.answer() == 42 and (tmp_path / "cleared").exists() and len(list(cache.entries())) == 1


@pytest.mark.parametrize("function", ["_generate", "_import"])
def test_clearing_the_cache_while_a_package_is_made(root, monkeypatch, function):
    original, calls = getattr(packages, function), itertools.count()

    def clear_first(*arguments):
        if next(calls) == 0:
            cache.clear()
        return original(*arguments)

    monkeypatch.setattr(packages, function, clear_first)
    rnn, expected = unseen_layer("torch")
    assert rnn(torch.ones(1, 1))[0].item() == expected and len(list(cache.entries())) == 1


def test_a_changed_compiler_does_not_reuse_entries(monkeypatch):
    rnn, _ = unseen_layer("torch")
    function, arguments = rnn._sized[0].compiled.recipe
    monkeypatch.setattr(packages, "_compiler_digest", lambda: "a later release")
    assert function(*arguments).package != rnn._sized[0].compiled.package


def fill_a_fifth(folder):
    (folder / "code").write_bytes(bytes(200_000))


def test_the_least_recently_used_entries_are_evicted(root, monkeypatch):
    monkeypatch.setenv("CELLGEN_CACHE_MIB", "1")
    for age, name in enumerate("abcde"):
        os.utime(cache.entry(name, fill_a_fifth), (age + 1, age + 1))
    (root / "records").mkdir()
    for name, age in (("old", 0), ("new", time.time())):
        (root / "records" / name).write_text("{}")
        os.utime(root / "records" / name, (age, age))
    cache.entry("a", never)
    for name in "fg":
        cache.entry(name, fill_a_fifth)
    assert sorted(path.name for path in root.iterdir()) == [*"adefg", "records"]
    assert [path.name for path in (root / "records").iterdir()] == ["new"]
    monkeypatch.setenv("CELLGEN_CACHE_MIB", "1 GB")
    with pytest.raises(ValueError, match="CELLGEN_CACHE_MIB must be a whole number"):
        cache.entry("h", fill)


def test_layers_work_while_each_build_evicts_all_others(backend, device, monkeypatch):
    monkeypatch.setenv("CELLGEN_CACHE_MIB", "0")
    for rnn, expected in [unseen_layer(backend) for _ in range(2)]:
        assert rnn.to(device)(torch.ones(1, 1, device=device))[0].item() == expected
    assert len(list(cache.entries())) <= 2  # the driver may be built beside a cell


def test_a_package_and_its_library_are_unloaded_once_nothing_uses_them(root, monkeypatch):
    monkeypatch.setattr(signature, "_MOST_RECENT", 1)
    monkeypatch.setattr(signature, "_recent", {})
    (live, expected), (dropped, other) = unseen_layer("cpu"), unseen_layer("cpu")
    x = torch.ones(1, 1, requires_grad=True)
    pending, saved, name = dropped(x)[0], pickle.dumps(dropped), dropped._sized[0].compiled.package
    (library,) = root.glob("kernels-*")

    def is_loaded():
        for _ in range(2):
            unseen_layer("torch")
            gc.collect()
        found = any(module.startswith(name) for module in sys.modules)
        assert sys.platform != "linux" or (str(library) in Path("/proc/self/maps").read_text()) == found
        return found

    del dropped
    assert is_loaded() and torch.autograd.grad(pending, x)[0].item() == other
    del pending
    for recent in vars(unused).values():  # these are bounded too
        getattr(recent, "cache_clear", lambda: None)()
    assert not is_loaded()
    assert live(x)[0].item() == expected and pickle.loads(saved)(x)[0].item() == other


def test_idle_memory_goes_back_to_the_system(monkeypatch):
    monkeypatch.setattr(memory, "_IDLE_SECONDS", 0.01)
    in_use, workspace = memory.borrow(1 << 23).fill_(7), memory.Workspace()
    memory.borrow(1 << 23)
    workspace.grow(1 << 23)
    memory.keep_workspace(workspace)
    idle, deadline = [weakref.ref(memory._idle[-1]), weakref.ref(workspace)], time.monotonic() + 60
    del workspace
    while any(one() is not None for one in idle):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert (in_use == 7).all()
