"""Quantised weights: the `Quantized` container, and rounding to each format."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from tpu_moe import checks
from tpu_moe.pytree import assemble, checked_pytree, updated
from tpu_moe_kernels.operands import static
from tpu_moe_kernels.xla import FP8, FP8_MAX, decode
from tpu_moe_kernels.xla.formats import SMALLEST_SCALE, spread

BlockShape = tuple[int | None, int | None]
"""The (rows, columns) of a weight that share a scale. None or -1 is the whole axis."""

VALUE_DTYPES = (FP8, jnp.int8, jnp.uint8, jnp.int4, jnp.uint4, jnp.float4_e2m1fn)
FP4_MAX = 6.0

DEFAULT_BLOCK_SHAPES: dict[str, BlockShape] = {
    "fp8": (128, 128),
    "int8": (None, 1),
    "int4": (128, 1),
    "mxfp4": (32, 1),
    "nvfp4": (16, 1),
}


@checked_pytree
@dataclass(frozen=True, init=False, eq=False)
class Quantized:
    """A weight `(values - zero_point) * scale * global_scale`, kept exactly as it is given.

    Args:
        values: `[E, rows, columns]`, in float8_e4m3fn, (u)int8, (u)int4 or float4_e2m1fn.
        scale: `[E, ceil(rows / block rows), ceil(columns / block columns)]` in any float type,
            or `[E]` for one scale an expert.
        zero_point: Integers that broadcast to `scale`.
        block_shape: The (rows, columns) that share a scale. It may be left out where each block is
            a whole axis, or a power of two that divides it.
        group_index: `[E, rows]`, GPTQ's act-order: row i takes the scales of block `group_index[e, i]`.
        global_scale: `[E]` or a scalar, as in NVFP4.

    Every array may have a leading layer axis too.
    """

    values: Array
    scale: Array
    zero_point: Array | None
    group_index: Array | None
    global_scale: Array | None
    block_shape: tuple[int, int] = static()

    def __init__(
        self,
        values: ArrayLike,
        scale: ArrayLike,
        zero_point: ArrayLike | None = None,
        *,
        block_shape: BlockShape | None = None,
        group_index: ArrayLike | None = None,
        global_scale: ArrayLike | None = None,
    ) -> None:
        values = checks.array("values", values)
        checks.dtype_in("values.dtype", values.dtype, VALUE_DTYPES)
        check_weight_shape("values", values)
        *leading, rows, _ = values.shape
        scale = _scale("scale", scale)
        if scale.shape == tuple(leading):
            scale = scale[..., None, None]
        block_shape = _block_shape_of(values.shape, scale.shape, block_shape)

        if isinstance(zero_point, int):
            zero_point = np.asarray(zero_point, np.min_scalar_type(zero_point))
        if zero_point is not None:
            if not jnp.issubdtype(values.dtype, jnp.integer):
                raise ValueError(f"zero_point is given for {values.dtype} values; only integers have one")
            zero_point = checks.integers("zero_point", zero_point)
            if zero_point.shape == tuple(leading):
                zero_point = zero_point[..., None, None]
            zero_point = _broadcast("zero_point", zero_point, scale.shape, "the shape of scale")
        if global_scale is not None:
            global_scale = _scale("global_scale", global_scale)
            if global_scale.shape == (*leading, 1, 1):
                global_scale = global_scale[..., 0, 0]
            global_scale = _broadcast("global_scale", global_scale, tuple(leading), "one for each expert")
            global_scale = (
                global_scale if global_scale.dtype == jnp.float32 else global_scale.astype(jnp.float32)
            )
        if group_index is not None:
            group_index = checks.integers("group_index", group_index)
            group_index = _broadcast("group_index", group_index, (*leading, rows), "one for each input row")
            _check_group_index(group_index, block_shape[0])
        vars(self).update(
            values=values,
            scale=scale,
            zero_point=zero_point,
            group_index=group_index,
            global_scale=global_scale,
            block_shape=block_shape,
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> Array:
        """The weight as a float array."""
        return _dequantize(self, checks.dtype_in("dtype", dtype, checks.FLOAT_DTYPES))

    def take_columns(self, columns: slice) -> "Quantized":
        """`weight[..., columns]`, with the widest blocks that keep every scale where it was."""
        blocks = np.arange(self.shape[-1])[columns] // self.block_shape[1]
        block = math.gcd(*(np.flatnonzero(np.diff(blocks)) + 1).tolist()) or len(blocks)
        scale, zero_point = jax.tree.map(lambda a: a[..., blocks[::block]], (self.scale, self.zero_point))
        return updated(
            self,
            values=self.values[..., columns],
            scale=scale,
            zero_point=zero_point,
            block_shape=(self.block_shape[0], block),
        )

    def sort_rows(self) -> tuple["Quantized", Array]:
        """An act-order weight with its rows in order of group, and where each row came from."""
        assert self.group_index is not None
        order = jnp.argsort(self.group_index, axis=-1, stable=True).astype(jnp.int32)
        # The constructor cannot check a traced index. Groups of the wrong size must not pass for right.
        is_sound = _has_whole_groups(self.group_index, self.block_shape[0])[..., None, None]
        scale = jnp.where(is_sound, self.scale, jnp.full((), jnp.nan, self.scale.dtype))
        return updated(self, values=_take_rows(self.values, order), scale=scale, group_index=None), order

    def unsort_rows(self, order: Array) -> "Quantized":
        """The inverse of `sort_rows`."""
        position = jnp.argsort(order, axis=-1).astype(jnp.int32)
        return updated(
            self, values=_take_rows(self.values, position), group_index=position // self.block_shape[0]
        )


def check_weight_shape(name: str, weight: Any) -> None:
    checks.axes(name, weight, "[E, rows, columns], or [layers, E, rows, columns]", 3, 4)
    if 0 in weight.shape:
        raise ValueError(f"{name} has shape {weight.shape}; pass weights with no empty axis")


def _take_rows(matrices: Array, rows: Array) -> Array:
    return jnp.take_along_axis(matrices, rows[..., None], axis=-2, mode="clip")


def _scale(name: str, value: ArrayLike) -> Array:
    value = checks.array(name, value)
    if not jnp.issubdtype(value.dtype, jnp.floating):
        raise TypeError(
            f"{name} has dtype {value.dtype}; pass floats (view MXFP4's exponent bytes as jnp.float8_e8m0fnu)"
        )
    return value


def _broadcast(name: str, value: Array, shape: tuple[int, ...], meaning: str) -> Array:
    if value.shape == shape:
        return value
    pairs = zip(reversed(value.shape), reversed(shape), strict=False)
    if value.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in pairs):
        raise ValueError(f"{name} has shape {value.shape}; pass {meaning}, {shape}")
    return jnp.broadcast_to(value, shape)


def _explicit_block_shape(block_shape: Any, shape: tuple[int, ...]) -> tuple[int, int]:
    if not isinstance(block_shape, tuple | list) or len(block_shape) != 2:
        raise ValueError(f"block_shape is {block_shape!r}; pass (rows, columns), such as (128, 1)")
    rows, columns = (
        size if block in (None, -1) else checks.count(f"block_shape[{axis}]", block)
        for axis, (block, size) in enumerate(zip(block_shape, shape[-2:], strict=True))
    )
    return rows, columns


def _block_shape_of(shape: tuple[int, ...], scale_shape: tuple[int, ...], given: Any) -> tuple[int, int]:
    if len(scale_shape) != len(shape) or scale_shape[:-2] != shape[:-2] or 0 in scale_shape:
        leading = ", ".join(map(str, shape[:-2]))
        raise ValueError(
            f"scale has shape {scale_shape}; for values of shape {shape}, "
            f"pass one of shape ({leading}, row blocks, column blocks)"
        )
    if given is None:
        given = [size // blocks for size, blocks in zip(shape[-2:], scale_shape[-2:], strict=True)]
        for block, size, blocks in zip(given, shape[-2:], scale_shape[-2:], strict=True):
            if blocks > 1 and (block * blocks != size or block.bit_count() != 1):
                raise ValueError(
                    f"scale has shape {scale_shape}, which leaves the block size of values of shape {shape} "
                    "in doubt; pass block_shape=(rows, columns)"
                )
    rows, columns = _explicit_block_shape(given, shape)
    expected = (*shape[:-2], -(-shape[-2] // rows), -(-shape[-1] // columns))
    if scale_shape != expected:
        raise ValueError(
            f"scale has shape {scale_shape}, but block_shape={(rows, columns)} on values of shape {shape} "
            f"needs {expected}; correct one of the two"
        )
    return rows, columns


def _has_whole_groups(group_index: Array, block_rows: int) -> Array:
    return (jnp.sort(group_index, axis=-1) == jnp.arange(group_index.shape[-1]) // block_rows).all(axis=-1)


def _check_group_index(group_index: Array, block_rows: int) -> None:
    if isinstance(group_index, jax.ShapeDtypeStruct):
        return
    is_sound = _has_whole_groups(group_index, block_rows).all()
    if not isinstance(is_sound, jax.core.Tracer) and not is_sound:
        raise ValueError(
            f"group_index does not put {block_rows} rows in each group; pass GPTQ's whole g_idx, "
            "a permutation of arange(rows) // group size"
        )


@functools.partial(jax.jit, static_argnames="dtype")
def _dequantize(weight: Quantized, dtype: DTypeLike) -> Array:
    scale, zero_point, block_shape = weight.scale, weight.zero_point, weight.block_shape
    if (groups := weight.group_index) is not None:
        scale, zero_point = jax.tree.map(lambda a: _take_rows(a, groups), (scale, zero_point))
        block_shape = (1, block_shape[1])
    return decode(weight.values, scale, zero_point, weight.global_scale, block_shape).astype(dtype)


def quantize(
    weight: Array, format: str, block_shape: BlockShape | None = None, *, zero_point: bool = False
) -> Quantized:
    """Rounds `weight[..., rows, columns]` to the nearest values of `format`; see `Experts.quantize`."""
    checks.one_of("format", format, DEFAULT_BLOCK_SHAPES)
    default = DEFAULT_BLOCK_SHAPES[format]
    block = _explicit_block_shape(default if block_shape is None else block_shape, weight.shape)
    if format.endswith("fp4") and block != default:
        raise ValueError(f"block_shape is {block_shape}, but {format} is defined on {default}; leave it out")
    if zero_point and not format.startswith("int"):
        raise ValueError(f"zero_point is True, but {format} has none; use 'int4' or 'int8', or leave it out")
    return _round_to_nearest(weight, format, block, bool(zero_point))


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _round_to_nearest(weight: Array, format: str, block: tuple[int, int], asymmetric: bool) -> Quantized:
    # A 16-bit scale is as good as a float32 one to 4-bit values. In float16 it could underflow.
    scale_dtype = jnp.bfloat16 if format == "int4" and weight.dtype != jnp.float32 else jnp.float32
    weight = weight.astype(jnp.float32)
    *leading, rows, columns = weight.shape
    height, width = min(block[0], rows), min(block[1], columns)
    padded = jnp.pad(weight, [(0, 0)] * len(leading) + [(0, -rows % height), (0, -columns % width)])
    blocks = padded.reshape(*leading, -1, height, padded.shape[-1] // width, width)
    largest = jnp.abs(blocks).max(axis=(-3, -1))

    def step(span: Array, steps: float) -> Array:
        return _round(jnp.maximum(span / steps, SMALLEST_SCALE), scale_dtype)

    def per_element(per_block: Array) -> Array:
        return spread(spread(per_block.astype(jnp.float32), -2, block[0], rows), -1, block[1], columns)

    zero_point = global_scale = None
    if format == "fp8":
        dtype, scale = FP8, step(largest, FP8_MAX)
    elif format == "mxfp4":
        # The smallest power of two that clips nothing.
        fraction, exponent = jnp.frexp(step(largest, FP4_MAX))
        power = jnp.where(fraction == 0.5, exponent - 1, exponent)
        dtype, scale = jnp.float4_e2m1fn, (power + 127).astype(jnp.uint8).view(jnp.float8_e8m0fnu)
    elif format == "nvfp4":
        global_scale = step(largest.max(axis=(-2, -1)), FP4_MAX * FP8_MAX)
        relative = largest / FP4_MAX / global_scale[..., None, None]
        dtype, scale = jnp.float4_e2m1fn, _round(jnp.clip(relative, 2.0**-9, FP8_MAX), FP8)
        weight /= global_scale[..., None, None]
    elif asymmetric:
        dtype = jnp.dtype(f"u{format}")
        lowest, highest = blocks.min(axis=(-3, -1), initial=0.0), blocks.max(axis=(-3, -1), initial=0.0)
        scale = step(highest - lowest, jnp.iinfo(dtype).max)
        zero_point = (
            jnp.round(-lowest / scale.astype(jnp.float32)).clip(0, jnp.iinfo(dtype).max).astype(dtype)
        )
    else:
        dtype = jnp.dtype(format)
        scale = step(largest, jnp.iinfo(dtype).max)

    values = weight / per_element(scale)
    if jnp.issubdtype(dtype, jnp.integer):
        values = jnp.round(values) + (0 if zero_point is None else per_element(zero_point))
    limits: Any = jnp.iinfo(dtype) if jnp.issubdtype(dtype, jnp.integer) else jnp.finfo(dtype)
    return assemble(
        Quantized,
        values=values.clip(float(limits.min), float(limits.max)).astype(dtype),
        scale=scale,
        zero_point=zero_point,
        group_index=None,
        global_scale=global_scale,
        block_shape=block,
    )


def _round(x: Array, dtype: DTypeLike) -> Array:
    # Values must be fitted to the scale as it is stored, and XLA may skip a cast that is cast back.
    return jax.lax.optimization_barrier(x.astype(dtype))
