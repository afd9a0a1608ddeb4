"""The loop that all of the kernels share.

Each thread block keeps one block of its own side, queries or keys, in shared memory. The blocks of
the other side that it can see stream past, and are fetched a few steps ahead.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

# The rows of one tensor-core instruction.
BLOCK = 64
_STAGES = 2
# With the layouts spelt out, this lowers in half the time of the default.
_SEMANTICS = plgpu.LoweringSemantics.Lane


class Side(NamedTuple):
    """Queries or keys. A query sees a key of its segment if their places are within reach.

    Attributes:
      matrices: the operands of the matmuls. A group is one head of one residue class.
      statistics: a number for each row and group.
      places: positions. An extra key has that of the first query which sees it.
      whole: for each block, the segment that fills it, or 0.
    """

    matrices: tuple[Float[Array, "batch length groups dim"], ...]
    statistics: tuple[Float[Array, "batch groups length"], ...]
    segments: Int[Array, "batch classes length"]
    places: Int[Array, "batch classes length"]
    whole: Int[Array, "batch classes blocks"]


class Link(Protocol):
    """Which blocks of the other side a block visits."""

    def visited(self, block: Array) -> tuple[Array, Array]:
        """The first, and how many."""

    def is_inside(self, block: Array, other: Array) -> Array:
        """Whether every pair of the two blocks is within reach."""

    def is_within_reach(self, offsets: Array) -> Array:
        """Takes the other side's places minus one's own."""


class Kernel(NamedTuple):
    """A pass over the tiles. Its functions get matrices as references, and statistics as arrays.

    Attributes:
      start: `(matrices, statistics) -> carry`, for the own block.
      step: `(own matrices, other matrices, other statistics, masked, carry) -> carry`, in which
        `masked(scores)` puts minus infinity where a pair is hidden.
      finish: `carry -> (matrices, statistics)`.
      results: how many of each `finish` gives.
    """

    start: Callable[..., Any]
    step: Callable[..., Any]
    finish: Callable[..., Any]
    results: tuple[int, int]


def by_row(vector: Float[Array, "rows"], columns: int = BLOCK) -> Float[Array, "rows columns"]:
    return lax.broadcast_in_dim(vector, (BLOCK, columns), [0])


def by_column(reference: Any) -> Float[Array, "rows columns"]:
    vector = plgpu.load(reference, layout=plgpu.Layout.WGMMA.reduce(0))
    return lax.broadcast_in_dim(vector, (BLOCK, BLOCK), [1])


def sweep(
    kernel: Kernel, own: Side, others: Sequence[Side], links: Sequence[Link]
) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
    """The matrices and statistics that the kernel gives for the own side."""
    batch, length, groups, dim = (like := own.matrices[0]).shape
    swizzled = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]
    matrix = functools.partial(plgpu.SMEM, dtype=like.dtype, transforms=swizzled)
    streamed = others[0]._replace(whole=None)  # type: ignore[arg-type]
    stages = jax.tree.map(lambda x: plgpu.SMEM((_STAGES, BLOCK), x.dtype), streamed)
    stages = stages._replace(matrices=(matrix((_STAGES, BLOCK, dim)),) * len(streamed.matrices))
    results = (
        (jax.ShapeDtypeStruct(like.shape, like.dtype),) * kernel.results[0],
        (jax.ShapeDtypeStruct((batch, groups, length), jnp.float32),) * kernel.results[1],
    )
    return plgpu.kernel(
        functools.partial(_thread_block, kernel, links),
        out_type=results,
        scratch_types=[
            (matrix((BLOCK, dim)),) * len(own.matrices),
            plgpu.Barrier(num_arrivals=len(own.matrices)),
            stages,
            plgpu.Barrier(num_arrivals=len(jax.tree.leaves(streamed)), num_barriers=_STAGES),
        ],
        grid=(batch, groups, length // BLOCK),
        grid_names=("row", "group", "block"),
        kernel_name=kernel.step.__qualname__.partition(".")[0],
        compiler_params=plgpu.CompilerParams(approx_math=True, lowering_semantics=_SEMANTICS),
    )(own, tuple(others))


def _thread_block(
    kernel: Kernel,
    links: Sequence[Link],
    own: Any,
    others: Any,
    matrix_results: Any,
    statistic_results: Any,
    matrices: Any,
    own_arrival: Any,
    stages: Any,
    arrivals: Any,
) -> None:
    row, group, block = map(lax.axis_index, ("row", "group", "block"))
    residue = lax.div(group, own.matrices[0].shape[2] // own.segments.shape[1])

    def block_of(side: Any, index: Array) -> Any:
        rows = pl.ds(index * BLOCK, BLOCK)
        return side._replace(
            matrices=tuple(x.at[row, rows, group] for x in side.matrices),
            statistics=tuple(x.at[row, group, rows] for x in side.statistics),
            segments=side.segments.at[row, residue, rows],
            places=side.places.at[row, residue, rows],
            whole=None,
        )

    # The steps go through one link's blocks, and then through the next one's.
    spans, steps = [], jnp.int32(0)
    for link in links:
        first, count = link.visited(block)
        spans.append((steps, steps + count, first - steps))
        steps += count

    def fetch(step: Array) -> None:
        stage = lax.rem(step, _STAGES)
        for side, (begin, end, shift) in zip(others, spans, strict=True):

            def copy(side: Any = side, shift: Array = shift) -> None:
                pairs = map(jax.tree.leaves, (block_of(side, step + shift), stages))
                for source, target in zip(*pairs, strict=True):
                    plgpu.copy_gmem_to_smem(source, target.at[stage], arrivals.at[stage])

            pl.when((begin <= step) & (step < end))(copy)

    mine = block_of(own, block)
    for source, target in zip(mine.matrices, matrices, strict=True):
        plgpu.copy_gmem_to_smem(source, target, own_arrival)
    pl.loop(0, _STAGES)(fetch)
    load = functools.partial(plgpu.load, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)
    segments, places, *statistics = map(load, (mine.segments, mine.places, *mine.statistics))
    segment = own.whole[row, residue, block]
    plgpu.barrier_wait(own_arrival)

    def visit(link: Link, side: Any, shift: Array, step: Array, carry: Any) -> Any:
        stage, index = lax.rem(step, _STAGES), step + shift
        is_whole = (side.whole[row, residue, index] == segment) & (segment != 0)

        def masked(scores: Array) -> Array:
            def hide() -> Array:
                offsets = by_column(stages.places.at[stage]) - by_row(places)
                is_together = by_column(stages.segments.at[stage]) == by_row(segments)
                return jnp.where(is_together & link.is_within_reach(offsets), scores, -jnp.inf)

            return lax.cond(is_whole & link.is_inside(block, index), lambda: scores, hide)

        plgpu.barrier_wait(arrivals.at[stage])
        theirs = ([x.at[stage] for x in arrays] for arrays in stages[:2])
        carry = kernel.step(matrices, *theirs, masked, carry)
        plgpu.commit_smem()  # The reads of this stage come before the copy into it.
        fetch(step + _STAGES)
        return carry

    carry = kernel.start(matrices, statistics)
    for link, side, (begin, end, shift) in zip(links, others, spans, strict=True):
        carry = lax.fori_loop(begin, end, functools.partial(visit, link, side, shift), carry)

    new_matrices, new_statistics = kernel.finish(carry)
    rows = pl.ds(block * BLOCK, BLOCK)
    for result, vector in zip(statistic_results, new_statistics, strict=True):
        result[row, group, rows] = vector
    for buffer, values in zip(matrices, new_matrices, strict=False):
        buffer[...] = values.astype(buffer.dtype)
    plgpu.commit_smem()
    for buffer, result in zip(matrices, matrix_results, strict=False):
        plgpu.copy_smem_to_gmem(buffer, result.at[row, rows, group])
    plgpu.wait_smem_to_gmem(0)
