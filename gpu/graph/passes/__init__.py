"""The optimiser: an ordered list of functions from graph to graph."""

from collections.abc import Callable

from gpu.graph.ir import Graph
from gpu.graph.passes.attention import fuse_attention
from gpu.graph.passes.elementwise import fuse_formulas, fuse_into_movement, fuse_row_reductions
from gpu.graph.passes.epilogues import fold_scales, fuse_epilogues
from gpu.graph.passes.in_place import write_in_place
from gpu.graph.passes.pools import pool_after_reduction
from gpu.graph.passes.prologues import fuse_prologues
from gpu.graph.passes.schedule import schedule
from gpu.graph.passes.split_axes import split_copied_axes
from gpu.graph.passes.squeeze_excite import fuse_squeeze_excite

PASSES: tuple[Callable[[Graph], Graph], ...] = (
    schedule,
    fold_scales,
    pool_after_reduction,
    fuse_formulas,
    fuse_epilogues,
    fuse_squeeze_excite,
    fuse_attention,
    schedule,
    fuse_row_reductions,
    fuse_prologues,
    split_copied_axes,
    fuse_into_movement,
    schedule,
    write_in_place,  # last, since nodes then read one part of a buffer before another part is written
)


def optimise(graph: Graph) -> Graph:
    for run in PASSES:
        graph = run(graph)
    return graph
