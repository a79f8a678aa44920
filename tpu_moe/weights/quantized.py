"""`Quantized`: a quantised matrix as users give it."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from tpu_moe import checks, mesh
from tpu_moe.pytree import assemble, exportable
from tpu_moe_kernels.interface.formats import Format, from_storable, resample, storable
from tpu_moe_kernels.interface.rows import FP8
from tpu_moe_kernels.interface.weight import Weight

BlockShape = tuple[int | None, int | None]
"""The (rows, columns) of a weight that share a scale. None or -1 is the whole axis."""

VALUE_DTYPES = (FP8, jnp.int8, jnp.uint8, jnp.int4, jnp.uint4, jnp.float4_e2m1fn)
_ARRAYS = ("values", "scale", "zero_point", "group_index", "global_scale")
_STATIC = ("codes", "zero_dtype", "block_shape", "rounded_from")


@exportable
@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, init=False, eq=False, repr=False)
class Quantized:
    """A weight `(values - zero_point) * scale * global_scale`, kept exactly as it is given.

    Args:
        values: `[E, rows, columns]`, in float8_e4m3fn, (u)int8, (u)int4 or float4_e2m1fn.
        scale: `[E, ceil(rows / block rows), ceil(columns / block columns)]` in any float type,
            or `[E]` for one scale an expert.
        zero_point: Integers that broadcast to `scale`, as that is given.
        block_shape: The (rows, columns) that share a scale. It may be left out where each block is
            a whole axis, or a power of two that divides it.
        group_index: `[E, rows]`, GPTQ's act-order: row i takes the scales of block `group_index[e, i]`.
        global_scale: `[E]` or a scalar, as in NVFP4.

    Every array may have a leading layer axis too.
    """

    arrays: dict[str, Any]  # the leaves, by the names above
    # The dtypes of the values and the zero points as they were given: uint4 is held as int4's bits.
    codes: Any
    zero_dtype: Any
    block_shape: tuple[int, int]
    rounded_from: Any  # the float dtype that `Experts.quantize` was given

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

        if isinstance(zero_point, int):
            zero_point = np.asarray(zero_point, np.min_scalar_type(zero_point))
        if zero_point is not None:
            if not jnp.issubdtype(values.dtype, jnp.integer):
                raise ValueError(f"zero_point is given for {values.dtype} values; only integers have one")
            zero_point = checks.integers("zero_point", zero_point)
        if scale.ndim == len(leading):  # one for each expert, as is a zero point with no more axes
            scale = scale[..., None, None]
            if zero_point is not None and zero_point.ndim <= len(leading):
                zero_point = zero_point[..., None, None]
        block_shape = _block_shape_of(values.shape, scale.shape, block_shape)
        if zero_point is not None:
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
        others: dict[str, Any] = {"group_index": group_index, "global_scale": global_scale}
        vars(self).update(vars(self.unchecked(values, scale, zero_point, **others, block_shape=block_shape)))

    @staticmethod
    def unchecked(
        values: Any,
        scale: Any,
        zero_point: Any = None,
        *,
        block_shape: tuple[int, int],
        group_index: Any = None,
        global_scale: Any = None,
        rounded_from: Any = None,
    ) -> "Quantized":
        """From arrays that have their full shapes already. NumPy's stay on the host."""
        given = dict(zip(_ARRAYS, (values, scale, zero_point, group_index, global_scale), strict=True))
        return assemble(
            Quantized,
            arrays={name: None if array is None else storable(array) for name, array in given.items()},
            codes=values.dtype,
            zero_dtype=None if zero_point is None else zero_point.dtype,
            block_shape=block_shape,
            rounded_from=rounded_from,
        )

    @staticmethod
    def from_weight(weight: Weight) -> "Quantized":
        """A plain weight's own arrays."""
        format = weight.format
        return assemble(
            Quantized,
            arrays={name: getattr(weight, name, None) for name in _ARRAYS},
            codes=format.codes,
            zero_dtype=format.zero_point,
            block_shape=format.block_shape,
            rounded_from=format.rounded_from,
        )

    def as_weight(self) -> Weight:
        """The same arrays, but for `group_index`."""
        arrays = {name: array for name, array in self.arrays.items() if name != "group_index"}
        return Weight(**arrays, depth=self.shape[-2], width=self.shape[-1], format=self.format)

    def replace(self, **changes: Any) -> "Quantized":
        """`unchecked`, with this weight's fields for those that are not given."""
        fields = {name: getattr(self, name) for name in _ARRAYS if name not in changes}
        return self.unchecked(
            **fields, **{"block_shape": self.block_shape, "rounded_from": self.rounded_from} | changes
        )

    @property
    def values(self) -> Array:
        return from_storable(self.arrays["values"], self.codes)

    @property
    def scale(self) -> Array:
        return self.arrays["scale"]

    @property
    def zero_point(self) -> Array | None:
        held = self.arrays["zero_point"]
        return None if held is None else from_storable(held, self.zero_dtype)

    @property
    def group_index(self) -> Array | None:
        return self.arrays["group_index"]

    @property
    def global_scale(self) -> Array | None:
        return self.arrays["global_scale"]

    @property
    def format(self) -> Format:
        return Format(
            codes=self.codes,
            block_shape=self.block_shape,
            scale=self.scale.dtype,
            zero_point=self.zero_dtype,
            rounded_from=self.rounded_from,
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return self.arrays["values"].shape

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> Array:
        """The weight as a float array."""
        return _dequantize(self, checks.dtype_in("dtype", dtype, checks.FLOAT_DTYPES))

    def take_columns(self, columns: slice) -> "Quantized":
        """`weight[..., columns]`, with the widest blocks that keep every scale where it was."""
        blocks = np.arange(self.shape[-1])[columns] // self.block_shape[1]
        block = math.gcd(*(np.flatnonzero(np.diff(blocks)) + 1).tolist()) or len(blocks)
        scale, zero_point = jax.tree.map(lambda a: a[..., blocks[::block]], (self.scale, self.zero_point))
        block_shape = self.block_shape[0], block
        return self.replace(
            values=self.values[..., columns], scale=scale, zero_point=zero_point, block_shape=block_shape
        )

    def with_blocks(self, block_shape: tuple[int, int]) -> "Quantized":
        """The same weight, if all that each of the new blocks covers has one scale."""
        scale, zero_point = jax.tree.map(
            lambda a: resample(a, self.block_shape, block_shape, self.shape), (self.scale, self.zero_point)
        )
        return self.replace(scale=scale, zero_point=zero_point, block_shape=block_shape)

    def __repr__(self) -> str:
        arrays = ", ".join(f"{name}={array!r}" for name, array in self.arrays.items() if array is not None)
        return f"Quantized({arrays}, block_shape={self.block_shape})"

    def tree_flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        return list(self.arrays.values()), tuple(getattr(self, name) for name in _STATIC)

    def tree_flatten_with_keys(self) -> tuple[list[Any], tuple[Any, ...]]:
        """Such as `int4_values`: Orbax would cast a leaf of the same name to another format's codes."""
        arrays, structure = self.tree_flatten()
        dtypes = {"values": self.codes, "zero_point": self.zero_dtype}
        names = (name if dtypes.get(name) is None else f"{dtypes[name]}_{name}" for name in _ARRAYS)
        return list(zip(map(jax.tree_util.GetAttrKey, names), arrays, strict=True)), structure

    @classmethod
    def tree_unflatten(cls, structure: tuple[Any, ...], arrays: Any) -> "Quantized":
        static = dict(zip(_STATIC, structure, strict=True))
        return assemble(cls, arrays=dict(zip(_ARRAYS, arrays, strict=True)), **static)


def check_weight_shape(name: str, weight: Any) -> None:
    checks.axes(name, weight, "[E, rows, columns], or [layers, E, rows, columns]", 3, 4)
    if 0 in weight.shape:
        raise ValueError(f"{name} has shape {weight.shape}; pass weights with no empty axis")


def take_rows(matrices: Array, rows: Array) -> Array:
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


def explicit_block_shape(block_shape: Any, shape: tuple[int, ...]) -> tuple[int, int]:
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
    rows, columns = explicit_block_shape(given, shape)
    expected = (*shape[:-2], -(-shape[-2] // rows), -(-shape[-1] // columns))
    if scale_shape != expected:
        raise ValueError(
            f"scale has shape {scale_shape}, but block_shape={(rows, columns)} on values of shape {shape} "
            f"needs {expected}; correct one of the two"
        )
    return rows, columns


def has_whole_groups(group_index: Array, block_rows: int) -> Array:
    return (jnp.sort(group_index, axis=-1) == jnp.arange(group_index.shape[-1]) // block_rows).all(axis=-1)


def _check_group_index(group_index: Array, block_rows: int) -> None:
    if isinstance(group_index, jax.ShapeDtypeStruct):
        return
    is_sound = has_whole_groups(group_index, block_rows).all()
    if not isinstance(is_sound, jax.core.Tracer) and not is_sound:
        raise ValueError(
            f"group_index does not put {block_rows} rows in each group; pass GPTQ's whole g_idx, "
            "a permutation of arange(rows) // group size"
        )


@mesh.keeping_split
@functools.partial(jax.jit, static_argnums=1)
def _dequantize(matrix: Quantized, dtype: DTypeLike) -> Array:
    if (groups := matrix.group_index) is not None:
        scale, zero_point = jax.tree.map(lambda a: take_rows(a, groups), (matrix.scale, matrix.zero_point))
        matrix = matrix.replace(scale=scale, zero_point=zero_point, block_shape=(1, matrix.block_shape[1]))
    floats, factor = matrix.as_weight().decoded(-2)
    assert factor is not None
    return (floats * factor).astype(dtype)
