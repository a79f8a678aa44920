"""Small steps that the kernels' bodies share. A vector is one register: `lanes` elements of 32 bits."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc

from tpu_moe_kernels.tpu.sparse_core.words import TILE_COLUMNS, per_word

Ref: TypeAlias = Any  # a ref, a view of one, or its type before the launch
Index: TypeAlias = Any  # an int, or a scalar or vector of int32


def divide(index: Index, divisor: int) -> Index:
    """`index // divisor` for an index that is not negative."""
    if divisor == 1:
        return index
    if divisor & (divisor - 1) == 0:
        return index >> (divisor.bit_length() - 1)
    if jnp.ndim(index) == 0:
        return lax.div(index, jnp.int32(divisor))
    # The compiler has no signed division of vectors.
    return lax.div(index.view(jnp.uint32), jnp.uint32(divisor)).view(jnp.int32)


def divide_up(index: Index, divisor: int) -> Index:
    return divide(index + (divisor - 1), divisor)


def least(first: Index, second: Index) -> Index:
    return jnp.where(first < second, first, second)


def greatest(first: Index, second: Index) -> Index:
    return jnp.where(first > second, first, second)


def aligned(index: Index, size: int) -> Any:
    """Block number `index` of an axis that is cut into blocks of `size`."""
    return pl.ds(pl.multiple_of(index * size, size), size)


def splat(ref: Ref, index: Index, lanes: int) -> Array:
    """`ref[index]` in every lane. VMEM has no scalar load; take lane 0 for a scalar."""
    return plsc.load_gather(ref, [jnp.full((lanes,), index, jnp.int32)])


def scalar_at(ref: Ref, index: Index, lanes: int) -> Index:
    """`ref[index]`, an instruction sooner than by `splat`, if `ref` has a vector to spare at its end."""
    return ref[pl.ds(index, lanes)][0]


def word_rows(ref: Ref) -> Ref:
    """A matrix in HBM as its 32-bit words. Row r of a narrow type is field r % p of word row r // p."""
    return ref if per_word(ref.dtype) == 1 else ref.bitcast(jnp.int32)


def for_each_in_block(index: Index, size: int) -> Callable[[Callable[[Index], None]], None]:
    """Calls `body(i)` for each i in block number `index`, in order.

    The loop's own bounds are constants, because JAX lowers the body of a loop with traced bounds twice.
    """

    def run(body: Callable[[Index], None]) -> None:
        first = index * size
        pl.loop(0, size)(lambda offset: body(first + offset))

    return run


def for_each_vector(words: int, lanes: int, fields: int = 1) -> Callable[[Callable[..., None]], None]:
    """Calls `body(in_words, *in_columns)` along a row, with slices of one vector, in any order.

    `in_words` is the vector's place in a packed row, and `in_columns` the places of its `fields` fields
    in the unpacked row. With one field the two are the same.
    """

    def run(body: Callable[..., None]) -> None:
        @plsc.parallel_loop(0, words, lanes, unroll=2)
        def _(word: Index) -> None:
            if fields == 1:
                columns = [word]
            else:
                # Each whole tile before this word is `fields` tiles of the unpacked row.
                before = word & -TILE_COLUMNS
                first = word + (before if fields == 2 else before * (fields - 1))
                columns = [first, *(first + field * TILE_COLUMNS for field in range(1, fields))]
            body(*(pl.ds(start, lanes) for start in (word, *columns)))

    return run


def switch(index: Index, cases: int, branch: Callable[[int], None], first: int = 0) -> None:
    """Runs `branch(index)` with `index`, which is below `cases`, as a Python int. It bisects."""
    if cases - first == 1:
        branch(first)
        return
    middle = (first + cases) // 2
    lax.cond(
        index < middle,
        lambda: switch(index, middle, branch, first),
        lambda: switch(index, cases, branch, middle),
    )


def wait_for(count: Index, source: Ref, target: Ref, semaphore: Ref) -> None:
    """Waits for `count` DMAs of the size of `source`. They finish in any order, so wait for all."""

    @pl.loop(0, count)
    def _(_: Index) -> None:
        pltpu.make_async_copy(source, target, semaphore).wait()


def load_blocks(source: Ref, target: Ref, first: Index, count: Index, size: int, semaphore: Ref) -> None:
    """Copies `count` blocks of `size` words, from block `first` of `source`, to the front of `target`."""

    @pl.loop(0, count)
    def _(block: Index) -> None:
        ends = source.at[aligned(first + block, size)], target.at[aligned(block, size)]
        pltpu.make_async_copy(*ends, semaphore).start()

    wait_for(count, source.at[:size], target.at[:size], semaphore)


def load_range(source: Ref, block: Index, target: Ref, lanes: int) -> tuple[Index, Index]:
    """The first two numbers in a block of `source` that is as long as `target`."""
    pltpu.sync_copy(source.at[aligned(block, target.shape[0])], target)
    numbers = target[:lanes]
    return numbers[0], numbers[1]
