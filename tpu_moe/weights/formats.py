"""The formats that `Experts.quantize` rounds to, and rounding to the nearest value of one."""

import functools
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from tpu_moe import checks, mesh
from tpu_moe.weights.quantized import BlockShape, Quantized, explicit_block_shape
from tpu_moe_kernels.interface.formats import spread
from tpu_moe_kernels.interface.rows import FP8, FP8_MAX, SMALLEST_SCALE

FP4_MAX = 6.0


class Scales(NamedTuple):
    scale: Array
    zero_point: Array | None = None
    global_scale: Array | None = None


class NamedFormat(ABC):
    """A type of codes, and the way to choose their scales. `Format` in the kernels' package decodes them."""

    codes: Any
    block_shape: BlockShape  # the default
    has_fixed_blocks = False

    @abstractmethod
    def scales(self, lowest: Array, highest: Array, source_dtype: DTypeLike) -> Scales:
        """For blocks that lie between float32 `lowest <= 0` and `highest >= 0`."""


def _step(span: Array, steps: float, dtype: DTypeLike = jnp.float32) -> Array:
    return _round(jnp.maximum(span / steps, SMALLEST_SCALE), dtype)


def _round(x: Array, dtype: DTypeLike) -> Array:
    # Values must be fitted to the scale as it is stored, and XLA may skip a cast that is cast back.
    return lax.optimization_barrier(x.astype(dtype))


class Fp8(NamedFormat):
    codes, block_shape = FP8, (128, 128)

    def scales(self, lowest: Array, highest: Array, source_dtype: DTypeLike) -> Scales:
        return Scales(_step(jnp.maximum(-lowest, highest), FP8_MAX))


class Integers(NamedFormat):
    """Unsigned codes have a zero point."""

    def __init__(self, codes: str, block_shape: BlockShape) -> None:
        self.codes, self.block_shape = jnp.dtype(codes), block_shape

    def scales(self, lowest: Array, highest: Array, source_dtype: DTypeLike) -> Scales:
        limits = jnp.iinfo(self.codes)
        # A 16-bit scale is as good as a float32 one to 4-bit values. In float16 it could underflow.
        dtype = jnp.bfloat16 if limits.bits == 4 and source_dtype != jnp.float32 else jnp.float32
        if limits.min < 0:
            return Scales(_step(jnp.maximum(-lowest, highest), limits.max, dtype))
        scale = _step(highest / 2 - lowest / 2, limits.max / 2, dtype)  # the whole span could overflow
        zero_point = jnp.round(-lowest / scale.astype(jnp.float32)).clip(0, limits.max)
        return Scales(scale, zero_point.astype(self.codes))


class Mxfp4(NamedFormat):
    codes, block_shape, has_fixed_blocks = jnp.float4_e2m1fn, (32, 1), True

    def scales(self, lowest: Array, highest: Array, source_dtype: DTypeLike) -> Scales:
        """The smallest power of two that clips nothing."""
        fraction, exponent = jnp.frexp(_step(jnp.maximum(-lowest, highest), FP4_MAX))
        power = jnp.where(fraction == 0.5, exponent - 1, exponent)
        return Scales((power + 127).astype(jnp.uint8).view(jnp.float8_e8m0fnu))


class Nvfp4(NamedFormat):
    codes, block_shape, has_fixed_blocks = jnp.float4_e2m1fn, (16, 1), True

    def scales(self, lowest: Array, highest: Array, source_dtype: DTypeLike) -> Scales:
        largest = jnp.maximum(-lowest, highest)
        global_scale = _step(largest.max(axis=(-2, -1)), FP4_MAX * FP8_MAX)
        relative = largest / FP4_MAX / global_scale[..., None, None]
        return Scales(_round(jnp.clip(relative, 2.0**-9, FP8_MAX), FP8), global_scale=global_scale)


FORMATS: dict[str, NamedFormat] = {
    "fp8": Fp8(),
    "int8": Integers("int8", (None, 1)),
    "int4": Integers("int4", (128, 1)),
    "mxfp4": Mxfp4(),
    "nvfp4": Nvfp4(),
}
WITH_ZERO_POINT = {"int8": Integers("uint8", (None, 1)), "int4": Integers("uint4", (128, 1))}


def quantize(
    weight: Array,
    format: str,
    block_shape: BlockShape | None = None,
    *,
    zero_point: bool = False,
    name: str = "the weight",
) -> Quantized:
    """Rounds `weight[..., rows, columns]` to the nearest values of `format`; see `Experts.quantize`."""
    checks.one_of("format", format, FORMATS)
    if zero_point and format not in WITH_ZERO_POINT:
        raise ValueError(f"zero_point is True, but {format} has none; use 'int4' or 'int8', or leave it out")
    named = (WITH_ZERO_POINT if zero_point else FORMATS)[format]
    default = named.block_shape
    block = explicit_block_shape(default if block_shape is None else block_shape, weight.shape)
    if named.has_fixed_blocks and block != default:
        raise ValueError(f"block_shape is {block_shape}, but {format} is defined on {default}; leave it out")
    quantized = _round_compiled(weight, named, block)
    if not isinstance(quantized.scale, jax.core.Tracer) and jnp.isnan(quantized.scale).any():
        raise ValueError(f"{name} holds NaN or infinity, which {format} would hide; repair it first")
    return quantized


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _round_to_nearest(weight: Array, format: NamedFormat, block: tuple[int, int]) -> Quantized:
    """A block that holds NaN or infinity gets the scale NaN."""
    source_dtype, weight = weight.dtype, weight.astype(jnp.float32)
    *leading, rows, columns = weight.shape
    height, width = min(block[0], rows), min(block[1], columns)
    padded = jnp.pad(weight, [(0, 0)] * len(leading) + [(0, -rows % height), (0, -columns % width)])
    blocks = padded.reshape(*leading, -1, height, padded.shape[-1] // width, width)
    finite = jnp.where(jnp.isfinite(blocks), blocks, 0.0)
    scale, zero_point, global_scale = format.scales(
        finite.min(axis=(-3, -1), initial=0.0), finite.max(axis=(-3, -1), initial=0.0), source_dtype
    )

    if global_scale is not None:
        weight /= global_scale[..., None, None]
    values = weight / spread(scale.astype(jnp.float32), block, weight.shape)
    is_integer = jnp.issubdtype(format.codes, jnp.integer)
    if is_integer:
        values = jnp.round(values)
    if zero_point is not None:
        values += spread(zero_point.astype(jnp.float32), block, weight.shape)
    limits: Any = jnp.iinfo(format.codes) if is_integer else jnp.finfo(format.codes)
    return Quantized.unchecked(
        values.clip(float(limits.min), float(limits.max)).astype(format.codes),
        jnp.where(jnp.isfinite(blocks).all(axis=(-3, -1)), scale, jnp.full((), jnp.nan, scale.dtype)),
        zero_point,
        global_scale=global_scale,
        block_shape=block,
        rounded_from=source_dtype,
    )


def _refuse_gradient(*_: Any) -> Any:
    raise NotImplementedError(
        "quantize has no gradient, since it rounds; pass its result through jax.lax.stop_gradient"
    )


# Raising only in the backward pass lets a straight-through estimator stop the gradient afterwards.
_round_to_nearest.defvjp(lambda *arguments: (_round_to_nearest(*arguments), None), _refuse_gradient)
_round_compiled = mesh.keeping_split(jax.jit(_round_to_nearest, static_argnums=(1, 2)))
