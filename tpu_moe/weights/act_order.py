"""GPTQ's act-order, in which each row of a matrix names its own group of scales.

Kernels never see it. A weight's rows are sorted by group once, and each call then permutes the columns of
the activations to match, for each row's own expert.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from tpu_moe import mesh
from tpu_moe.weights.quantized import Quantized, has_whole_groups, take_rows
from tpu_moe_kernels.interface.backend import Backend
from tpu_moe_kernels.interface.operands import Epilogue, Product, Rows, ScaledRows
from tpu_moe_kernels.interface.weight import Transposed, Weight


@mesh.keeping_split
def sort_rows(matrix: Quantized) -> tuple[Quantized, Array]:
    """The matrix with its rows in order of group, and where each row came from."""
    assert matrix.group_index is not None
    order = jnp.argsort(matrix.group_index, axis=-1, stable=True).astype(jnp.int32)
    # The constructor cannot check a traced index. Groups of the wrong size must not pass for right.
    is_sound = has_whole_groups(matrix.group_index, matrix.block_shape[0])[..., None, None]
    scale = jnp.where(is_sound, matrix.scale, jnp.full((), jnp.nan, matrix.scale.dtype))
    return matrix.replace(values=take_rows(matrix.values, order), scale=scale, group_index=None), order


@mesh.keeping_split
def unsort_rows(arguments: tuple[Quantized, Array]) -> Quantized:
    """The inverse of `sort_rows`."""
    matrix, position = arguments[0], inverse(arguments[1])
    group_index = position // matrix.block_shape[0]
    return matrix.replace(values=take_rows(matrix.values, position), group_index=group_index)


def inverse(order: Array) -> Array:
    return jnp.argsort(order, axis=-1).astype(jnp.int32)


def is_used(weights: Sequence[Weight]) -> bool:
    return any(weight.row_order is not None for weight in weights)


def reorder(
    backend: Backend, rows: Rows, weight: Weight, group_sizes: Array, first_row: Array | None = None
) -> tuple[Rows, Weight]:
    """The operands for a kernel: each row with its columns in its expert's order, and the bare weight."""
    if weight.row_order is None:
        return rows, weight
    assert not isinstance(rows, ScaledRows)
    permuted = _permute(backend, rows, weight, weight.row_order, group_sizes, first_row)
    return permuted, weight.replace(row_order=None)


def restore(
    backend: Backend, rows: Array, weight: Weight, group_sizes: Array, first_row: Array | None = None
) -> Array:
    """A product with `transposed(weight)`, with its columns back in the input's order."""
    if weight.row_order is None:
        return rows
    return _permute(backend, rows, weight, inverse(weight.row_order), group_sizes, first_row)


def transposed(*weights: Weight) -> Transposed:
    return Transposed(tuple(weight.replace(row_order=None) for weight in weights))


def gmm(
    backend: Backend,
    rows: Rows,
    weights: Sequence[Weight],
    group_sizes: Array,
    epilogue: Epilogue,
    first_row: Array | None = None,
) -> Product:
    """`Backend.gmm` for weights that may be in act-order."""

    def multiply(some: Sequence[Weight], epilogue: Epilogue) -> Product:
        lhs, _ = reorder(backend, rows, some[0], group_sizes, first_row)
        bare = tuple(weight.replace(row_order=None) for weight in some)
        return backend.gmm(lhs, bare, group_sizes, epilogue, first_row)

    if all(weight.row_order is weights[0].row_order for weight in weights):
        return multiply(weights, epilogue)
    reason = "gate and up each have their own act-order"
    return backend.activate_apart(lambda i, own: multiply([weights[i]], own), len(weights), epilogue, reason)


def _permute(
    backend: Backend, rows: Array, weight: Weight, order: Array, group_sizes: Array, first_row: Array | None
) -> Array:
    backend.report("xla_act_order", "permutes each row's columns for its expert")
    group_ends = jnp.cumsum(group_sizes) + (0 if first_row is None else first_row)
    expert = jnp.searchsorted(group_ends, jnp.arange(len(rows)), side="right")
    if weight.first_expert is not None:
        expert += weight.first_expert
    return jnp.take_along_axis(rows, jnp.take(order, expert, axis=0, mode="clip"), axis=1, mode="clip")
