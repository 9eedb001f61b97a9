"""Cells that already exist in PyTorch, brought into the same graph as those written with `@cell`.

One recorder serves `scan`, `from_module` and `from_tree_module`. Each call runs one step and notes its ATen operations
on a *tape*. The tape is the key to the compiled cell, so nothing can go stale. Only a new tape is imported: the step is
recorded at sizes that are primes, that tape is followed on stand-in tensors, and the cell is compared with it.

| On every call | Job |
|---|---|
| `scanning`, `loop`, `fallback`, `structures` | `scan`; its arguments and its plain loop; the warning; nested tensors |
| `repeats` | what that loop gives a row that is left out |
| `settling`, `steadiness` | run the first steps for real; whether all later ones are sure to be like them |
| `results`, `surrogates` | results as the loop's; a backward that has changed |
| `gradients`, `reach` | which tensors autograd links to each result: of one step; of the whole loop |
| `exporting`, `free_sizes` | a look at the step of a `scan` that is being exported; the sizes for which it holds |
| `module`, `calling`, `layers`, `edges` | `from_module`; how it calls a module; the layers; odd shapes and dtypes |
| `precision`, `mixed` | the dtypes that a step runs in; a module that mixes them |
| `known_sizes`, `untraced` | the sizes at which a module's last look holds; plain Python within a traced call |
| `variants`, `wiring`, `writes` | what is kept of a look at a module; where its tensors are; attributes that it sets |
| `guards`, `upkeep` | check quickly that a module is unchanged; look again under a tracer if it is not |
| `trees`, `nodes`, `leaves` | `from_tree_module`; how it calls a module; nodes without children |
| `look`, `surroundings`, `generators` | one recorded step; who else watches it; its random numbers |
| `effects`, `bytecode`, `purity`, `places` | what it does outside torch; a line's names; trusted code; copies |
| `pausing` | keeps torch's own Python out of that watch |
| `recording`, `methods`, `operators`, `tape` | note its operations, and refuse what no tape can hold |
| `internals` | the private names of torch that all this needs |
| `transfers` | keeps that step from making the host wait for a GPU |
| `catalogue` | finds the cell for a tape, and decides which sizes and numbers to leave open |
| `fused`, `weights` | run the cell, on parameters made from the tape's leaves |

| For a new tape | Job |
|---|---|
| `importing`, `tree_import`, `probes` | the stages of an import; tapes at prime sizes |
| `replay`, `portable`, `sandbox` | run a tape again, on the CPU, on stand-ins |
| `step`, `tracer`, `functions` | a cell from a replay; who follows each operation; an `autograd.Function` |
| `rows`, `frames`, `views` | know which number of which graph node every element of a tensor is |
| `pointwise`, `structured`, `layout`, `indexing`, `products`, `reductions`, `draws` | the operations on such tensors |
| `casts`, `integers` | where the step's dtypes round; integers that wrap round or may be too large for a float |
| `composites` | further operations, written with those |
| `recorder` | notes the operations on weights alone, which torch runs once per call |
| `limits`, `check`, `refusals` | refuse what is too large; compare the result with the step; word a refusal |
"""

from .module import from_module
from .rnn import from_rnn
from .scanning import scan
from .trees import from_tree_module

__all__ = ["from_module", "from_rnn", "from_tree_module", "scan"]
