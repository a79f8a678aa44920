"""One of an expert's matrices with its bias: as the user gave it, or in a back end's own layout."""

import dataclasses
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from tpu_moe import backends, checks
from tpu_moe.quantization import Quantized, check_weight_shape
from tpu_moe_kernels.backend import Backend
from tpu_moe_kernels.operands import Activation, Rows, ScaledRows, Weight, static

Matrix = Array | Quantized
Tree = TypeVar("Tree")


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Projection:
    """Every array starts with `[E]`, or with `[layers, E]`.

    Sizes are read from the arrays wherever the layout allows, so that slicing, stacking or sharding
    the leaves gives a valid `Projection`.
    """

    matrix: Matrix | Weight  # a Weight is packed, and holds the bias too
    bias: Array | None = None
    row_order: Array | None = None  # act-order: row i of the matrix meets the input's column row_order[e, i]
    rank: int = static(default=3)  # the number of axes in one layer's values
    dtype: Any = static(default=None)  # of a packed float matrix, which may be stored as anything

    @staticmethod
    def checked(name: str, matrix: Any, bias_name: str, bias: Any) -> "Projection":
        if not isinstance(matrix, Quantized):
            matrix = checks.array(name, matrix)
            if matrix.dtype not in checks.FLOAT_DTYPES:
                raise TypeError(
                    f"{name} has dtype {matrix.dtype}; use bfloat16, float16 or float32, "
                    "or wrap quantised values in tpu_moe.Quantized(values, scale)"
                )
            check_weight_shape(name, matrix)
        if bias is not None:
            bias = checks.floats(bias_name, bias)
            expected = (*matrix.shape[:-2], matrix.shape[-1])
            checks.shape(bias_name, bias, expected, meaning=f"one value for each expert and column of {name}")
        return Projection(matrix, bias)

    @property
    def leading(self) -> tuple[int, ...]:
        """`(E,)` or `(layers, E)`."""
        shape = self.matrix.values.shape if isinstance(self.matrix, Weight) else self.matrix.shape
        return shape[: len(shape) - self.rank + 1]

    @property
    def depth(self) -> int:
        return self.matrix.depth if isinstance(self.matrix, Weight) else self.matrix.shape[-2]

    @property
    def width(self) -> int:
        return self.matrix.width if isinstance(self.matrix, Weight) else self.matrix.shape[-1]

    @property
    def float_dtype(self) -> Any:
        """The dtype that activations must have; None for a quantised matrix, which serves any."""
        return self.dtype if isinstance(self.matrix, Quantized | Weight) else self.matrix.dtype

    @property
    def has_act_order(self) -> bool:
        return self.row_order is not None or self._needs_sorting

    @property
    def _needs_sorting(self) -> bool:
        return isinstance(self.matrix, Quantized) and self.matrix.group_index is not None

    def _is_foreign(self, backend: Backend) -> bool:
        return isinstance(self.matrix, Weight) and _owner(self.matrix) not in ("plain", backend.name)

    def plain(self) -> tuple[Matrix, Array | None]:
        """The matrix and the bias, in the form that the user gives."""
        matrix, bias = self.matrix, self.bias
        if isinstance(matrix, Weight):
            weight = backends.unpack(_owner(matrix), self._merge_leading(matrix))
            matrix, bias = self._split_leading(_matrix_and_bias(weight))
        if self.row_order is not None:
            assert isinstance(matrix, Quantized)
            matrix = matrix.unsort_rows(self.row_order)
        return matrix, bias

    def take_columns(self, columns: slice) -> "Projection":
        return Projection(*_take_columns(*self.plain(), columns))

    def pack(self, backend: Backend, parts: int = 1) -> tuple["Projection", ...]:
        """Each of `parts` equal runs of columns in the back end's layout, or the whole if it has none."""
        if isinstance(self.matrix, Weight) and _owner(self.matrix) == backend.name:
            return (self,)
        source = self._readable(backend)
        views = source.views(parts)
        packed = [backend.pack(view) for view in views]
        if all(weight is view for weight, view in zip(packed, views, strict=True)):
            return (source,)
        return tuple(source._holding(weight) for weight in packed)

    def _holding(self, weight: Weight) -> "Projection":
        if weight.layout == "plain" and weight.values.shape[1:] == (weight.depth, weight.width):
            return Projection(*self._split_leading(_matrix_and_bias(weight)), self.row_order)
        return Projection(
            self._split_leading(weight), None, self.row_order, weight.values.ndim, self.float_dtype
        )

    def operands(self, backend: Backend, layer: Array | None, parts: int = 1) -> list["Operand"]:
        """What the back end's matmul reads, for each of `parts` equal runs of columns."""
        source = self
        if self._is_foreign(backend) or self._needs_sorting:
            backend.report(
                "weight_copy", "the weights are rearranged on every call; call Experts.pack() once"
            )
            source, layer = pick_layer(self, layer)._readable(backend), None
        first_expert = None if layer is None else layer * self.leading[-1]
        row_order = pick_layer(source.row_order, layer)
        return [
            Operand(dataclasses.replace(view, first_expert=first_expert), row_order)
            for view in source.views(parts)
        ]

    def _readable(self, backend: Backend) -> "Projection":
        """With no other back end's layout, and with act-order rows sorted by group."""
        source = Projection(*self.plain()) if self._is_foreign(backend) else self
        if not source._needs_sorting:
            return source
        assert isinstance(source.matrix, Quantized)
        matrix, row_order = source.matrix.sort_rows()
        return Projection(matrix, source.bias, row_order)

    def views(self, parts: int) -> list[Weight]:
        """A `Weight` for each of `parts` equal runs of columns, all on the same arrays."""
        matrix = self.matrix
        if isinstance(matrix, Weight):
            weight = matrix
        else:
            fields = vars(matrix).copy() if isinstance(matrix, Quantized) else {"values": matrix}
            fields.pop("group_index", None)
            weight = Weight(**fields, bias=self.bias, depth=self.depth, width=self.width)
        weight, width = self._merge_leading(weight), self.width // parts
        return [
            dataclasses.replace(weight, first_column=weight.first_column + part * width, width=width)
            for part in range(parts)
        ]

    def _merge_leading(self, tree: Tree) -> Tree:
        if len(self.leading) == 1:
            return tree
        return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), tree)

    def _split_leading(self, tree: Tree) -> Tree:
        return jax.tree.map(lambda a: a.reshape(*self.leading, *a.shape[1:]), tree)


def pick_layer(tree: Tree, layer: Array | None) -> Tree:
    return tree if layer is None else jax.tree.map(lambda a: a[layer], tree)


def _owner(weight: Weight) -> str:
    return weight.layout.partition(":")[0]


def _take_columns(matrix: Matrix, bias: Array | None, columns: slice) -> tuple[Matrix, Array | None]:
    matrix = matrix.take_columns(columns) if isinstance(matrix, Quantized) else matrix[..., columns]
    return matrix, None if bias is None else bias[..., columns]


def _matrix_and_bias(weight: Weight) -> tuple[Matrix, Array | None]:
    matrix: Matrix = weight.values
    if weight.scale is not None:
        matrix = Quantized(
            weight.values,
            weight.scale,
            weight.zero_point,
            block_shape=weight.block_shape,
            global_scale=weight.global_scale,
        )
    if matrix.shape[-1] == weight.width:
        return matrix, weight.bias
    return _take_columns(matrix, weight.bias, slice(weight.first_column, weight.first_column + weight.width))


@dataclass(frozen=True)
class Operand:
    """A weight as kernels read it, and the order of the input columns that its rows expect."""

    weight: Weight
    row_order: Array | None


def multiply(
    backend: Backend,
    rows: Rows,
    operands: list[Operand],
    group_sizes: Array,
    *,
    out_dtype: DTypeLike,
    first_row: Array | None = None,
    row_scale: Array | None = None,
    activation: Activation | None = None,
) -> Rows:
    """`Backend.gmm` for weights that may be in act-order, which kernels never see."""

    def gmm(operands: list[Operand], out_dtype: DTypeLike, activation: Activation | None) -> Any:
        return backend.gmm(
            reorder_columns(backend, rows, operands[0].row_order, group_sizes, first_row),
            tuple(operand.weight for operand in operands),
            group_sizes,
            out_dtype=out_dtype,
            first_row=first_row,
            row_scale=row_scale,
            activation=activation,
        )

    if all(operand.row_order is operands[0].row_order for operand in operands):
        return gmm(operands, out_dtype, activation)
    assert activation is not None
    return activation(*(gmm([operand], jnp.float32, None) for operand in operands)).astype(out_dtype)


def reorder_columns(
    backend: Backend, rows: Rows, row_order: Array | None, group_sizes: Array, first_row: Array | None = None
) -> Rows:
    """Puts each row's columns in the order of its expert's act-order weight."""
    if row_order is None:
        return rows
    assert not isinstance(rows, ScaledRows)
    backend.report("xla_act_order", "permutes each row's columns for its expert")
    group_ends = jnp.cumsum(group_sizes) + (0 if first_row is None else first_row)
    group_of_row = jnp.searchsorted(group_ends, jnp.arange(len(rows)), side="right")
    return jnp.take_along_axis(
        rows, jnp.take(row_order, group_of_row, axis=0, mode="clip"), axis=1, mode="clip"
    )


def group_bounds(group_sizes: Array, group_offset: Array | None, groups: int, rows: int) -> Array:
    """Where each of `groups` groups from `group_offset` starts, and where the last one ends."""
    # Sizes that are negative, or that pass the last row, must not lead a kernel out of bounds.
    sizes = checks.as_int32(group_sizes).clip(0, rows)
    bounds = jnp.cumulative_sum(sizes, dtype=jnp.int32, include_initial=True).clip(0, rows)
    if group_offset is None:
        return bounds
    return jnp.take(bounds, group_offset + jnp.arange(groups + 1), mode="clip")


def zero_outside(rows: Array, bounds: Array) -> Array:
    row = jnp.arange(len(rows), dtype=jnp.int32)[:, None]
    return jnp.where((row >= bounds[0]) & (row < bounds[-1]), rows, 0)
