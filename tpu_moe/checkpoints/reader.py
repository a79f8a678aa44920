"""Reads experts into device arrays.

Threads decode a batch of experts at a time, straight into its place in the projection's arrays. For an
accelerator, `pack` then copies what it is given, so the experts go there in pieces.
"""

import functools
import gc
import itertools
import math
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub.utils import tqdm
from jax import Array, lax

from tpu_moe import backends
from tpu_moe.checkpoints import staging
from tpu_moe.checkpoints.linear import FLOATS, Linear, Parts
from tpu_moe.checkpoints.modules import Expert
from tpu_moe.checkpoints.schemes import HostMatrix, Scheme, decode
from tpu_moe.checkpoints.staging import Staged
from tpu_moe.weights.experts import Experts
from tpu_moe.weights.quantized import Quantized
from tpu_moe_kernels.interface.backend import Problem
from tpu_moe_kernels.interface.operands import Activation

EVERYTHING = slice(None)
PROGRESS_DELAY_SECONDS = 1.0
PIECES = 8
SMALL_STACK = 2**22  # a stack with fewer values than this is read in one piece
BATCH_BYTES = 2**23  # smaller matrices are decoded together, which spreads Python's overhead

HostProjection = tuple[HostMatrix, np.ndarray | None]


@dataclass(frozen=True)
class Reader:
    schemes: Mapping[str, Scheme]  # by the name of the `Linear`
    dtype: np.dtype | None  # for the experts' float weights
    title: str

    def experts(
        self,
        experts: Sequence[Expert],
        activation: str | Activation,
        columns: slice = EVERYTHING,
        *,
        pack: bool,
    ) -> Experts:
        """These experts, cut to `columns` of their intermediate width. Only their shards are opened."""
        _fetch(experts)
        first, step = experts[0], len(experts)
        if not _stays_in_place(pack):
            step = max(-(-len(experts) // PIECES), SMALL_STACK // (first.down.inputs * first.down.outputs))

        def read(some: Sequence[Expert]) -> Experts:
            parts, row_orders = dict[str, Any](gate=None), {}
            for name, like in first.projections().items():
                cut = (columns, EVERYTHING) if name == "down" else (EVERYTHING, columns)
                linears = [getattr(expert, name) for expert in some]
                (parts[name], parts[f"{name}_bias"]), order = self._stack(linears, like, cut, pack, bar)
                if order is not None:
                    row_orders[name] = order
            plain = Experts(**parts, activation=activation)
            plain = plain if self.dtype is None else plain.astype(self.dtype)
            plain = plain.with_parts(
                **{name: parts[name].as_weight().replace(row_order=o) for name, o in row_orders.items()}
            )
            return jax.block_until_ready(plain.pack() if pack else plain)

        total = len(first.projections()) * len(experts)
        with tqdm(total=total, desc=self.title, unit="matrix", delay=PROGRESS_DELAY_SECONDS) as bar:
            whole = read(experts[:step])
            if step < len(experts):
                whole = _with_room(whole, len(experts))
            for start in range(step, len(experts), step):
                whole = jax.block_until_ready(_insert(whole, read(experts[start : start + step]), start))
        return whole

    def column_block(self, expert: Expert) -> int | None:
        """The step at which the intermediate width can be cut between scale blocks; None under act-order."""
        *inputs, down = (self._host([linear])[0] for linear in expert.projections().values())
        if isinstance(down, Quantized) and down.group_index is not None:
            return None
        cut_axes = *((matrix, 1) for matrix in inputs), (down, 0)
        blocks = [matrix.block_shape[axis] for matrix, axis in cut_axes if isinstance(matrix, Quantized)]
        return math.lcm(*(block for block in blocks if block < expert.down.inputs))

    def are_alike(self, first: Expert, second: Expert) -> bool:
        """Whether two experts could be stacked."""
        pairs = zip(first.projections().values(), second.projections().values(), strict=True)
        return all(_form(self._host([a])) == _form(self._host([b])) for a, b in pairs)

    def floats(self, linear: Linear) -> tuple[Array, Array | None]:
        """A map outside the experts, such as the router, and its bias. Codes are decoded to float32."""
        matrix, bias = jax.tree.map(_to_device, self._host([linear]))
        matrix = np.asarray(matrix.dequantize() if isinstance(matrix, Quantized) else matrix)[0]
        _check_router_values(linear, np.isfinite(matrix))
        return jnp.array(matrix), None if bias is None else _checked_bias(linear, np.asarray(bias)[0])

    @staticmethod
    def vector(linear: Linear, *, is_bias: bool) -> Array:
        values = Parts([linear]).take("weight", FLOATS, (linear.outputs,))[0]
        if is_bias:
            return _checked_bias(linear, values)
        _check_router_values(linear, np.isfinite(values))
        return jnp.array(values)

    @staticmethod
    def expert_table(linear: Linear, num_experts: int) -> Array:
        ids = Parts([linear]).take("weight", ["I64", "I32"], (linear.inputs, linear.outputs))[0]
        if ids.min() < 0 or ids.max() >= num_experts:
            raise ValueError(
                f"{linear.name} holds ids from {ids.min()} to {ids.max()}, but config.json calls for "
                f"{num_experts} experts; check that it belongs to these weights"
            )
        return jnp.array(ids.astype(np.int32))

    def _host(self, linears: Sequence[Linear], cut: tuple[slice, slice] | None = None) -> HostProjection:
        """Maps that are stored alike, cut to some of their (rows, columns)."""
        matrix, bias = decode(linears, self.schemes[linears[0].name])
        if (half := linears[0].columns) is not None:
            matrix, bias = _take_columns(matrix, half), None if bias is None else bias[:, half]
        if cut is None:
            return matrix, bias
        return _cut(matrix, *cut), None if bias is None else bias[:, cut[1]]

    def _stack(
        self, linears: Sequence[Linear], first: Linear, cut: tuple[slice, slice], sort_rows: bool, bar: Any
    ) -> tuple[Any, Array | None]:
        """One projection's matrix and bias; and with `sort_rows`, where each act-order row came from."""
        like, bias = self._host([first], cut)
        form, order = _form((like, bias)), None
        if sort_rows and isinstance(like, Quantized) and like.group_index is not None:
            # `pack` would sort them too, but XLA's gather of 4-bit values is slow on a CPU.
            like, order = (
                like.replace(group_index=None),
                Staged((len(linears), like.shape[1]), np.dtype("i4")),
            )
        leaves, structure = jax.tree.flatten((like, bias))
        stacks = [Staged((len(linears), *leaf.shape[1:]), leaf.dtype) for leaf in leaves]
        # A batch is read whole, so a shard's columns are taken from one mapped matrix at a time.
        is_whole = like.shape[1:] == self._host([first])[0].shape[1:]
        size = max(1, BATCH_BYTES // _stored_bytes(first)) if is_whole else 1
        del like, bias, leaves

        def fill(batch: range) -> int:
            for _, run in itertools.groupby(batch, lambda expert: self._storage(linears[expert])):
                start, *others = run
                matrix, bias = self._host(linears[start : start + 1 + len(others)], cut)
                if _form((matrix, bias)) != form:
                    raise ValueError(
                        f"{linears[start].name} differs from {first.name} in dtype, quantisation or bias; "
                        "load a release whose experts are all stored alike"
                    )
                if order is not None:
                    assert isinstance(matrix, Quantized)
                    origins, matrix = _rows_by_group(matrix), matrix.replace(group_index=None)
                for stack, array in zip(stacks, jax.tree.leaves((matrix, bias)), strict=True):
                    stack.write(start, array)
                if order is not None:
                    order.write(start, origins)
                    stacks[0].reorder_rows(start, origins)
            return len(batch)

        batches = [range(len(linears))[start : start + size] for start in range(0, len(linears), size)]
        # Each thread holds its batch's part of the file, so a few large experts get few threads.
        with ThreadPoolExecutor(max(1, min(len(batches) // 2, os.cpu_count() or 1))) as pool:
            for count in pool.map(fill, batches):
                bar.update(count)
        arrays = [stack.to_device() for stack in stacks]
        gc.collect(0)  # JAX lets go of a transferred array only when the collector runs
        return jax.tree.unflatten(structure, arrays), None if order is None else order.to_device()

    def _storage(self, linear: Linear) -> Any:
        """Maps that agree in this can be decoded together."""
        return self.schemes[linear.name], {part: (t.dtype, t.shape) for part, t in linear.tensors.items()}


def _stays_in_place(pack: bool) -> bool:
    """Whether the arrays are finished once they are staged, so that pieces would save no memory."""
    return staging.is_on_cpu() and (
        not pack or backends.choose(None, Problem(("gmm",), "bfloat16")).name == "xla"
    )


@functools.partial(jax.jit, static_argnums=1)
def _with_room(piece: Experts, num_experts: int) -> Experts:
    return jax.tree.map(lambda a: jnp.pad(a, [(0, num_experts - len(a))] + [(0, 0)] * (a.ndim - 1)), piece)


@functools.partial(jax.jit, donate_argnums=0)
def _insert(whole: Experts, piece: Experts, start: int) -> Experts:
    return jax.tree.map(lambda a, part: lax.dynamic_update_slice_in_dim(a, part, start, 0), whole, piece)


def _stored_bytes(linear: Linear) -> int:
    """Of one expert's tensors."""
    return sum(tensor.nbytes for tensor in linear.tensors.values()) // (linear.stack or (0, 1))[1]


def _to_device(array: Any) -> Array:
    staged = Staged(array.shape, array.dtype)
    staged.write(0, array)
    return staged.to_device()


def _checked_bias(linear: Linear, bias: np.ndarray) -> Array:
    _check_router_values(linear, np.isfinite(bias) | (bias == -np.inf))  # -inf masks an expert
    return jnp.array(bias)


def _check_router_values(linear: Linear, is_sound: np.ndarray) -> None:
    """A top-k or a sigmoid would turn a broken value into an ordinary output."""
    if not is_sound.all():
        raise ValueError(f"{linear.name} holds NaN or infinity; load a checkpoint in which it is intact")


def _fetch(experts: Sequence[Expert]) -> None:
    """Downloads and checks every shard first, so that a bad one stops the load before it is long."""
    for expert in experts:
        for linear in expert.projections().values():
            _ = linear.tensors


def _form(projection: HostProjection) -> tuple[Any, list[tuple[tuple[int, ...], np.dtype]]]:
    """The tree structure, and one expert's shapes and dtypes, in which stacked projections must agree."""
    arrays, structure = jax.tree.flatten(projection)
    return structure, [(array.shape[1:], array.dtype) for array in arrays]


def _rows_by_group(matrix: Quantized) -> np.ndarray:
    # NumPy's stable sort is a radix sort only for narrow integers.
    groups = np.asarray(matrix.group_index, np.min_scalar_type(matrix.scale.shape[1]))
    return np.argsort(groups, kind="stable").astype(np.int32)


def _take_columns(matrix: HostMatrix, columns: slice) -> HostMatrix:
    if not isinstance(matrix, Quantized):
        return matrix[..., columns]
    if matrix.block_shape[1] > 1:
        return matrix.take_columns(columns)
    # With a scale for each column, views do, where `take_columns` would gather.
    scale, zero_point = jax.tree.map(lambda a: a[..., columns], (matrix.scale, matrix.zero_point))
    return matrix.replace(values=matrix.values[..., columns], scale=scale, zero_point=zero_point)


def _cut(matrix: HostMatrix, rows: slice, columns: slice) -> HostMatrix:
    """`matrix[..., rows, columns]`, for cuts that `Reader.column_block` allows."""
    if not isinstance(matrix, Quantized):
        return matrix[..., rows, columns]
    spans = (cut.indices(size) for cut, size in zip((rows, columns), matrix.shape[1:], strict=True))
    block_rows, block_columns = (
        slice(start // block, -(-stop // block))
        for (start, stop, _), block in zip(spans, matrix.block_shape, strict=True)
    )
    scale, zero_point = jax.tree.map(
        lambda a: a[..., block_rows, block_columns], (matrix.scale, matrix.zero_point)
    )
    return matrix.replace(values=matrix.values[..., rows, columns], scale=scale, zero_point=zero_point)
