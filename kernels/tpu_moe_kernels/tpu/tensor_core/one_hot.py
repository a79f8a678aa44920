"""Moves rows on a TensorCore, by multiplying them with a one-hot matrix.

    out = one_hot(indices) @ x

With few rows that is quicker than launching a SparseCore. The product is taken on each byte of x's bits,
as a number from 0 to 255. So every row arrives exactly, and a NaN, which would survive a product with
zero, stays in its own row.

The work is that of all the rows times all of x's, so it suits decoding only.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from tpu_moe_kernels.interface.sizes import bits, round_up
from tpu_moe_kernels.tpu.tensor_core.chip import LANES, SUBLANES, Ref, block_bytes, launch

GATHER_NAME, REDUCE_NAME = "tensor_core_one_hot_gather", "tensor_core_one_hot_reduce"
MOST_ROUTES = 512
"""Up to this many, the rows move this way by default, and inside the matmuls."""

CHUNK_ROWS = 128  # that a matmul gathers at a time
_STRIP = 512  # columns at a time, which bounds the values that are alive
_SOURCE_MULTIPLE = 32  # the rows of an 8-bit vector register


class Terms(NamedTuple):
    """A reduce's routes in a column each: for each tile of tokens, every token's first route, and so on."""

    rows: Any  # int32 [routes, 1]; -1 for none
    weights: Any  # float32 [routes, 1]; None for a gather


def terms_of(rows: Array, weights: Array | None, tile_tokens: int) -> Terms:
    """From `[T, K]` arrays."""

    def column(array: Array, fill: int) -> Array:
        padded = jnp.pad(array, ((0, -len(array) % tile_tokens), (0, 0)), constant_values=fill)
        return padded.reshape(-1, tile_tokens, array.shape[1]).swapaxes(1, 2).reshape(-1, 1)

    return Terms(column(rows, -1), None if weights is None else column(jnp.where(rows >= 0, weights, 0), 0))


def source_rows(rows: int) -> int:
    """The height of a block from which rows are picked. What lies past the array's end is never picked."""
    return round_up(rows, _SOURCE_MULTIPLE)


def vmem_bytes(routes: int, sources: int) -> int:
    """The indices' blocks, and the values that are alive while `routes` rows are picked from `sources`."""
    words = 4 * block_bytes(routes, 1, jnp.int32) + block_bytes(routes, sources, jnp.float32)
    return words + 3 * block_bytes(routes + sources, _STRIP, jnp.float32)


def gather_tokens(row_of_route: Ref, filled: Array, pairs: Sequence[tuple[Ref, Ref]]) -> None:
    """Inside a kernel: for each (tokens, rows), copies token t to the rows `row_of_route[:, t]`."""
    height = min(pairs[0][1].shape[0], CHUNK_ROWS)

    @pl.loop(jnp.int32(0), pl.cdiv(filled, jnp.int32(height)))
    def _(chunk: Array) -> None:
        top = pl.multiple_of(chunk * height, height)
        row = top + lax.broadcasted_iota(jnp.int32, (height, row_of_route.shape[1]), 0)
        matches = (row == row_of_route[j : j + 1, :] for j in range(row_of_route.shape[0]))
        one_hot = _one_hot(functools.reduce(jnp.logical_or, matches))
        for tokens, rows in pairs:
            for strip in _strips(tokens):
                rows[pl.ds(top, height), strip] = _from_bits(_pick(one_hot, tokens[:, strip]), rows.dtype)


def reduce_rows(terms: Terms, rows: Ref, out: Ref) -> None:
    """Inside a kernel: sums each token's weighted `rows` into `out`."""
    one_hot = _one_hot_of(terms.rows[...], 0, rows.shape[0])
    for strip in _strips(rows):
        picked = _from_bits(_pick(one_hot, rows[:, strip]), rows.dtype)
        out[:, strip] = _weighted_sum(picked, terms.weights[...], out.shape[0]).astype(out.dtype)


def gather(x: Array, indices: Array, *, chip: pltpu.TpuInfo) -> Array:
    """Row i is `x[indices[i]]`, for x of any dtype of 4 to 32 bits."""
    integers = x.view(f"int{bits(x.dtype)}")
    carried = integers.astype(jnp.int8) if bits(x.dtype) == 4 else integers
    out = _move(carried, indices[:, None], None, out_dtype=carried.dtype, chip=chip)
    return out.astype(integers.dtype).view(x.dtype)


def gather_reduce(
    x: Array, rows: Array, weights: Array, out_dtype: DTypeLike, *, chip: pltpu.TpuInfo
) -> Array:
    """`Backend.gather_reduce`."""
    return _move(x, rows, weights, out_dtype=jnp.dtype(out_dtype), chip=chip)


@functools.partial(jax.jit, static_argnames=("out_dtype", "chip"))
def _move(
    x: Array, rows: Array, weights: Array | None, *, out_dtype: DTypeLike, chip: pltpu.TpuInfo
) -> Array:
    """The grid is (tile of tokens, strip of columns, block of x's rows)."""
    (tokens, top_k), width = rows.shape, x.shape[1]
    multiple = _SOURCE_MULTIPLE if weights is None else SUBLANES
    tile_tokens = round_up(min(tokens, max(MOST_ROUTES // top_k, 1)), multiple)
    sources, columns = min(source_rows(len(x)), MOST_ROUTES), min(round_up(width, LANES), _STRIP)

    def kernel(terms: Terms, x: Ref, out: Ref, found: Ref) -> None:
        block = pl.program_id(2)
        picked = _pick(_one_hot_of(terms.rows[...], block * sources, sources), x[...])
        found[...] = picked | jnp.where(block == 0, 0, found[...])

        @pl.when(block == pl.num_programs(2) - 1)
        def _() -> None:
            result = _from_bits(found[...], x.dtype)
            if terms.weights is not None:
                result = _weighted_sum(result, terms.weights[...], tile_tokens)
            out[...] = result.astype(out.dtype)

    terms = terms_of(rows, weights, tile_tokens)
    terms_block = pl.BlockSpec((top_k * tile_tokens, 1), lambda i, j, k: (i, jnp.int32(0)))
    out_block = pl.BlockSpec((tile_tokens, columns), lambda i, j, k: (i, j))
    (out,) = launch(
        kernel,
        name=GATHER_NAME if weights is None else REDUCE_NAME,
        chip=chip,
        grid=(pl.cdiv(tokens, tile_tokens), pl.cdiv(width, columns), pl.cdiv(len(x), sources)),
        inputs=[
            (terms, jax.tree.map(lambda _: terms_block, terms)),
            (x, pl.BlockSpec((sources, columns), lambda i, j, k: (k, j))),
        ],
        outputs=[(jax.ShapeDtypeStruct((tokens, width), out_dtype), out_block)],
        scratch=[pltpu.VMEM((top_k * tile_tokens, columns), jnp.int32)],
    )
    return out


def _strips(ref: Ref) -> Iterator[slice]:
    width = ref.shape[1]
    return (slice(first, min(first + _STRIP, width)) for first in range(0, width, _STRIP))


def _one_hot(is_picked: Array) -> Array:
    return jnp.where(is_picked, jnp.float32(1), jnp.float32(0)).astype(jnp.bfloat16)


def _one_hot_of(indices: Array, first: Array | int, count: int) -> Array:
    """For `indices[R, 1]`, over the `count` rows from `first`."""
    return _one_hot(indices - first == lax.broadcasted_iota(jnp.int32, (len(indices), count), 1))


def _pick(one_hot: Array, source: Array) -> Array:
    """The bits of the picked rows, in int32; zero where none is."""
    words = pltpu.bitcast(source, f"int{bits(source.dtype)}").astype(jnp.int32)

    def byte(shift: int) -> Array:
        values = ((words >> shift) & 255).astype(jnp.float32).astype(jnp.bfloat16)
        product = jnp.dot(
            one_hot, values, precision=lax.Precision.DEFAULT, preferred_element_type=jnp.float32
        )
        return product.astype(jnp.int32) << shift

    return functools.reduce(jnp.bitwise_or, map(byte, range(0, bits(source.dtype), 8)))


def _from_bits(words: Array, dtype: DTypeLike) -> Array:
    return pltpu.bitcast(words.astype(f"int{bits(dtype)}"), dtype)


def _weighted_sum(rows: Array, weights: Array, tokens: int) -> Array:
    terms = rows.astype(jnp.float32) * weights
    return functools.reduce(
        jnp.add, (terms[first : first + tokens] for first in range(0, len(terms), tokens))
    )
