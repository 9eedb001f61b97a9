"""Cells that already exist in PyTorch, brought into the same graph as those written with `@cell`.

One recorder serves `fuse`, `scan`, `from_module` and `from_tree_module`. Each call runs one step and notes its ATen
operations on a *tape*. The tape is the key to the compiled cell, so nothing can go stale. Only a new tape is imported:
the step is recorded at sizes that are primes, that tape is lowered on stand-in tensors, and the cell is compared with
it.

| Folder | Job | Runs |
|---|---|---|
| `scan/` | the loop | on every call |
| `loops/` | the roles of what a loop's body reads and writes | on every call |
| `fuse/` | rewrite a function's loops | once |
| `modules/` | layers made from modules | on every call |
| `capture/` | record a step | on every call |
| `specialize/` | find the cell for a tape; free its sizes and verify it | on every call; for a new tape |
| `lowering/` | from ATen calls to the graph | for a new tape |
| `rules/` | one rule for each ATen operation | for a new tape |
"""

from . import saved

saved.answer_to_old_paths()
