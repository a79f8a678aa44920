"""Reads experts into device arrays.

NumPy gives a byte to each 4-bit value, and both the transfer and `pack` copy what they are given. So the
experts go through those steps a few at a time, and are then written into their place on the device.
"""

import functools
import gc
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

from tpu_moe.checkpoints.linear import FLOATS, Linear, Parts
from tpu_moe.checkpoints.modules import Expert
from tpu_moe.checkpoints.schemes import HostMatrix, Scheme, decode
from tpu_moe.weights.experts import Experts
from tpu_moe.weights.quantized import Quantized
from tpu_moe.weights.stored import Matrix
from tpu_moe_kernels.interface.operands import Activation

EVERYTHING = slice(None)
PROGRESS_DELAY_SECONDS = 1.0
PIECES = 8  # more would save memory, but on a CPU each costs a pass over all the 4-bit values
SMALL_STACK = 2**22  # a stack with fewer values than this is read in one piece
STRIP = 64  # a transpose in strips this wide stays in the cache

HostProjection = tuple[HostMatrix, np.ndarray | None]


@dataclass(frozen=True)
class Reader:
    schemes: Mapping[str, Scheme]  # by the name of the `Linear`
    activation: str | Activation
    dtype: np.dtype | None  # for the experts' float weights
    title: str

    def experts(self, experts: Sequence[Expert], columns: slice = EVERYTHING, *, pack: bool) -> Experts:
        """These experts, cut to `columns` of their intermediate width. Only their shards are opened."""
        _fetch(experts)
        first = experts[0]
        step = max(-(-len(experts) // PIECES), SMALL_STACK // (first.down.inputs * first.down.outputs))
        cuts = (EVERYTHING, columns), (EVERYTHING, columns), (columns, EVERYTHING)

        def read(some: Sequence[Expert]) -> Experts:
            (gate, gate_bias), (up, up_bias), (down, down_bias) = (
                self._stack(linears, like, *cut, bar)
                for linears, like, cut in zip(zip(*some, strict=True), first, cuts, strict=True)
            )
            biases = {"gate_bias": gate_bias, "up_bias": up_bias, "down_bias": down_bias}
            plain = Experts(gate, up, down, **biases, activation=self.activation)
            plain = plain if self.dtype is None else plain.astype(self.dtype)
            return jax.block_until_ready(plain.pack() if pack else plain)

        with tqdm(
            total=3 * len(experts), desc=self.title, unit="matrix", delay=PROGRESS_DELAY_SECONDS
        ) as bar:
            whole = read(experts[:step])
            if step < len(experts):
                whole = _with_room(whole, len(experts))
            for start in range(step, len(experts), step):
                whole = jax.block_until_ready(_insert(whole, read(experts[start : start + step]), start))
        return whole

    def column_block(self, expert: Expert) -> int | None:
        """The step at which the intermediate width can be cut between scale blocks; None under act-order."""
        gate, up, down = (self._host(linear)[0] for linear in expert)
        if isinstance(down, Quantized) and down.group_index is not None:
            return None
        blocks = [
            m.block_shape[axis] for m, axis in ((gate, 1), (up, 1), (down, 0)) if isinstance(m, Quantized)
        ]
        return math.lcm(*(block for block in blocks if block < expert.down.inputs))

    def are_alike(self, first: Expert, second: Expert) -> bool:
        """Whether two experts could be stacked."""
        return all(_form(self._host(a)) == _form(self._host(b)) for a, b in zip(first, second, strict=True))

    def floats(self, linear: Linear) -> tuple[Array, Array | None]:
        """A router or a gate, and its bias. A quantised one is decoded to float32."""
        matrix, bias = jax.tree.map(jnp.array, self._host(linear))
        matrix = matrix.dequantize() if isinstance(matrix, Quantized) else matrix
        _check_router_values(linear, np.isfinite(np.asarray(matrix)))
        return matrix, None if bias is None else _checked_bias(linear, bias)

    @staticmethod
    def bias(linear: Linear) -> Array:
        return _checked_bias(linear, jnp.array(Parts(linear).take("bias", FLOATS, (linear.outputs,))))

    def _host(self, linear: Linear, rows: slice = EVERYTHING, columns: slice = EVERYTHING) -> HostProjection:
        matrix, bias = decode(linear, self.schemes[linear.name])
        if (half := linear.columns) is not None:
            matrix = matrix.take_columns(half) if isinstance(matrix, Quantized) else matrix[:, half]
            bias = None if bias is None else bias[half]
        return _cut(matrix, rows, columns), None if bias is None else bias[columns]

    def _stack(
        self, linears: Sequence[Linear], first: Linear, rows: slice, columns: slice, bar: Any
    ) -> tuple[Matrix, Array | None]:
        form = _form(self._host(first, rows, columns))
        stacks = [np.empty((len(linears), *shape), dtype) for shape, dtype in form[1]]

        def fill(expert: int) -> None:
            projection = self._host(linears[expert], rows, columns)
            if _form(projection) != form:
                raise ValueError(
                    f"{linears[expert].name} differs from {first.name} in dtype, quantisation or bias; "
                    "load a release whose experts are all stored alike"
                )
            for stack, array in zip(stacks, jax.tree.leaves(projection), strict=True):
                _copy(stack[expert, ...], array)

        # Each thread holds an unpacked expert, so a few large experts get few threads.
        with ThreadPoolExecutor(max(1, min(len(linears) // 2, os.cpu_count() or 1))) as pool:
            for _ in pool.map(fill, range(len(linears))):
                bar.update()
        arrays = jax.block_until_ready(jax.device_put(stacks))
        gc.collect(0)  # JAX lets go of a transferred array only when the collector runs
        return jax.tree.unflatten(form[0], arrays)


@functools.partial(jax.jit, static_argnums=1)
def _with_room(piece: Experts, num_experts: int) -> Experts:
    return jax.tree.map(lambda a: jnp.pad(a, [(0, num_experts - len(a))] + [(0, 0)] * (a.ndim - 1)), piece)


@functools.partial(jax.jit, donate_argnums=0)
def _insert(whole: Experts, piece: Experts, start: int) -> Experts:
    return jax.tree.map(lambda a, part: lax.dynamic_update_slice_in_dim(a, part, start, 0), whole, piece)


def _checked_bias(linear: Linear, bias: Array) -> Array:
    values = np.asarray(bias)
    _check_router_values(linear, np.isfinite(values) | (values == -np.inf))  # -inf masks an expert
    return bias


def _check_router_values(linear: Linear, is_sound: np.ndarray) -> None:
    """A top-k or a sigmoid would turn a broken value into an ordinary output."""
    if not is_sound.all():
        raise ValueError(f"{linear.name} holds NaN or infinity; load a checkpoint whose router is intact")


def _fetch(experts: Sequence[Expert]) -> None:
    """Downloads and checks every shard first, so that a bad one stops the load before it is long."""
    for expert in experts:
        for linear in expert:
            for part in linear.parts:
                linear.tensor(part)


def _form(projection: HostProjection) -> tuple[Any, list[tuple[tuple[int, ...], np.dtype]]]:
    """The tree structure, shapes and dtypes, in which stacked projections must agree."""
    arrays, structure = jax.tree.flatten(projection)
    return structure, [(array.shape, array.dtype) for array in arrays]


def _cut(matrix: HostMatrix, *cuts: slice) -> HostMatrix:
    """`matrix[rows, columns]`, for cuts that `Reader.column_block` allows."""
    if not isinstance(matrix, Quantized):
        return matrix[cuts]
    spans = (cut.indices(size) for cut, size in zip(cuts, matrix.shape, strict=True))
    blocks = tuple(
        slice(start // block, -(-stop // block))
        for (start, stop, _), block in zip(spans, matrix.block_shape, strict=True)
    )
    scale, zero_point = jax.tree.map(lambda a: a[blocks], (matrix.scale, matrix.zero_point))
    return matrix.replace(values=matrix.values[cuts], scale=scale, zero_point=zero_point)


def _copy(target: np.ndarray, source: np.ndarray) -> None:
    # As unsigned integers, since NumPy copies those faster than ml_dtypes' types, and without the GIL.
    target, source = (array.view(f"u{array.itemsize}") for array in (target, np.asarray(source)))
    if source.ndim == 2 and source.strides[0] < source.strides[1]:
        for first in range(0, source.shape[1], STRIP):
            target[:, first : first + STRIP] = source[:, first : first + STRIP]
    else:
        target[...] = source
