"""What each operation means, in float64 NumPy. Slow and plain, and it shares no code with what it checks.

Arguments are those of the operation of the same name. `Experts`, `Quantized` and `Routing` are read
only through their public attributes.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.numpy import float8_e4m3fn
from numpy.typing import NDArray

Floats = NDArray[np.float64]

TOLERANCES = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 6e-3, "float8_e4m3fn": 2e-2}
"""The largest `relative_error` that any back end may have, by the dtype of the activations."""


def _floats(array: Any) -> Floats:
    return np.asarray(array).astype(np.float64)


def relative_error(actual: Any, expected: Any) -> float:
    """`‖actual − expected‖ / ‖expected‖`; infinite for a NaN, or for any miss of an all-zero result."""
    distance, size = np.linalg.norm(_floats(actual) - _floats(expected)), np.linalg.norm(_floats(expected))
    if distance == 0:
        return 0.0
    return float(distance / size) if size > 0 and np.isfinite(distance) else math.inf


def _sigmoid(x: Floats) -> Floats:
    return np.exp(-np.logaddexp(0, -x))


def _silu(x: Floats) -> Floats:
    return x * _sigmoid(x)


def _situ(gate: Floats, up: Floats, limit: float, up_limit: float | None) -> Floats:
    capped_up = up if up_limit is None else up_limit * np.tanh(up / up_limit)
    return limit * np.tanh(gate / limit) * _sigmoid(gate) * capped_up


def _swigluoai(gate: Floats, up: Floats, limit: float = 7.0, alpha: float = 1.702) -> Floats:
    gate = np.minimum(gate, limit)
    return gate * _sigmoid(alpha * gate) * (up.clip(-limit, limit) + 1)


_OF_ONE: dict[str, Callable[[Floats], Floats]] = {
    "silu": _silu,
    "gelu": lambda x: x * np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: np.maximum(x, 0),
    "reglu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
}
_OF_TWO: dict[str, Callable[..., Floats]] = {
    "swigluoai": _swigluoai,
    "clamped_swiglu": lambda gate, up, limit: _silu(np.minimum(gate, limit)) * up.clip(-limit, limit),
    "swiglustep": lambda gate, up, limit: np.minimum(_silu(gate), limit) * up.clip(-limit, limit),
    "situ": _situ,
}


def activate(activation: Any, gate: Floats | None, up: Floats) -> Floats:
    """A built-in activation, or a function that takes NumPy's `(gate, up)`, or `(up)` if there is no gate."""
    if isinstance(activation, str):
        if activation in _OF_TWO:
            return _OF_TWO[activation](gate, up)
        return _OF_ONE[activation](up) if gate is None else _OF_ONE[activation](gate) * up
    if getattr(activation, "name", None) in _OF_TWO:
        return _OF_TWO[activation.name](gate, up, **vars(activation))
    return _floats(activation(up) if gate is None else activation(gate, up))


def dequantize(weight: Any, expert: int) -> Floats:
    """One expert's matrix, from a float array or a `Quantized`."""
    if not hasattr(weight, "block_shape"):
        return _floats(np.asarray(weight)[expert])
    values = _floats(np.asarray(weight.values)[expert])
    row_blocks = np.arange(values.shape[0]) // weight.block_shape[0]
    if weight.group_index is not None:
        row_blocks = np.asarray(weight.group_index)[expert]
    blocks = np.ix_(row_blocks, np.arange(values.shape[1]) // weight.block_shape[1])
    if weight.zero_point is not None:
        values -= _floats(np.asarray(weight.zero_point)[expert])[blocks]
    values *= _floats(np.asarray(weight.scale)[expert])[blocks]
    return values if weight.global_scale is None else values * _floats(weight.global_scale)[expert]


def round_rows_to_fp8(x: Any, columns: int | None = 128) -> Floats:
    """`x` after a round trip through fp8, with a scale for each row and `columns`; None is all."""
    x = _floats(x)
    columns = columns or x.shape[1]
    for first in range(0, x.shape[1], columns):
        block = x[:, first : first + columns]
        scale = np.maximum(np.abs(block).max(axis=1, keepdims=True) / 448, 2.0**-126)
        block[:] = _floats((block / scale).astype(float8_e4m3fn)) * scale
    return x


def route(
    logits: Any,
    top_k: int,
    *,
    score: str = "softmax",
    renormalize: bool = True,
    bias: Any = None,
    groups: tuple[int, int] | None = None,
    scale: float = 1.0,
    valid: Any = None,
) -> tuple[NDArray[np.int32], Floats]:
    """The ids and weights, each `[T, K]`."""
    logits = _floats(logits)
    ids, weights = np.full((len(logits), top_k), -1, np.int32), np.zeros((len(logits), top_k))
    for token in range(len(logits)) if valid is None else np.flatnonzero(valid):
        row = logits[token]
        scores = {
            "softmax": np.exp(row - np.logaddexp.reduce(row)),
            "sigmoid": _sigmoid(row),
            "sqrtsoftplus": np.sqrt(np.logaddexp(0, row)),
        }[score]
        ranking = row if bias is None and groups is None else scores + (0 if bias is None else _floats(bias))
        if groups is not None:
            members = ranking.reshape(groups[0], -1)
            merit = np.sort(members, axis=1)[:, -2:].sum(axis=1)
            members[np.argsort(-merit, kind="stable")[groups[1] :]] = -np.inf
        ids[token] = np.argsort(-ranking, kind="stable")[:top_k]
        chosen = scores[ids[token]]
        weights[token] = scale * chosen / (chosen.sum() + 1e-20 if renormalize else 1)
    return ids, weights


def _expert_function(
    experts: Any, rounded: Callable[[Floats], Floats]
) -> Callable[[int, Floats, Any], Floats]:
    """`function(expert, x, factor)`: one expert's output for the rows `factor * x`."""
    gate, up, down = (
        (experts.gate, experts.gate_bias),
        (experts.up, experts.up_bias),
        (experts.down, experts.down_bias),
    )

    def function(expert: int, x: Floats, factor: Any) -> Floats:
        def linear(rows: Floats, weight: Any, bias: Any) -> Floats:
            return rows @ dequantize(weight, expert) + (0 if bias is None else _floats(bias)[expert])

        x = factor * rounded(x)
        hidden = activate(experts.activation, None if gate[0] is None else linear(x, *gate), linear(x, *up))
        return linear(rounded(hidden), *down)

    return function


def fused_moe_gmm(
    x: Any,
    experts: Any,
    routing: Any,
    *,
    shared: Any = None,
    expert_offset: Any = None,
    activation_dtype: Any = None,
    activation_block: int | None = 128,
) -> Floats:
    shape = np.shape(x)
    x = _floats(x).reshape(-1, shape[-1])
    ids = np.asarray(routing.ids).astype(np.int64).reshape(len(x), np.shape(routing.ids)[-1])
    ids = np.where(ids < 0, -1, ids - (0 if expert_offset is None else np.asarray(expert_offset).item()))
    weights = _floats(routing.weights).reshape(ids.shape)
    real = np.ones(len(x), bool) if routing.valid is None else np.ravel(routing.valid)
    ids[~real] = -1

    def rounded(rows: Floats) -> Floats:
        return rows if activation_dtype is None else round_rows_to_fp8(rows, activation_block)

    y = np.zeros_like(x)
    routed = _expert_function(experts, rounded)
    for expert in np.unique(ids[(ids >= 0) & (ids < experts.num_experts)]):
        tokens, slots = np.nonzero(ids == expert)
        weight = weights[tokens, slots, None]
        out = routed(expert, x[tokens], weight) if routing.on_input else weight * routed(expert, x[tokens], 1)
        np.add.at(y, tokens, out)

    if shared is not None:
        shared, gate = shared if isinstance(shared, tuple) else (shared, np.ones(len(x)))
        visit = _expert_function(shared, rounded)
        for expert in range(shared.num_experts):
            y[real] += _floats(gate).reshape(-1, 1)[real] * visit(expert, x[real], 1)
    return y.reshape(shape)


def gmm(lhs: Any, rhs: Any, group_sizes: Any, *, group_offset: int = 0, bias: Any = None) -> Floats:
    lhs = _floats(lhs)
    out = np.zeros((len(lhs), rhs.shape[2]))
    bounds = np.concatenate([[0], np.cumsum(np.asarray(group_sizes))])
    for group in range(rhs.shape[0]):
        rows = slice(bounds[group_offset + group], bounds[group_offset + group + 1])
        out[rows] = lhs[rows] @ dequantize(rhs, group) + (0 if bias is None else _floats(bias)[group])
    return out


def ragged_gather(x: Any, indices: Any, start: int, end: int) -> Floats:
    """The unspecified rows are NaN."""
    out = np.full((len(indices), x.shape[1]), np.nan)
    out[start:end] = _floats(np.asarray(x)[np.asarray(indices)[start:end]])
    return out


def ragged_gather_reduce(
    x: Any, indices: Any, topk_weights: Any, valid_rows_mask: Any, reduce_group_size: int
) -> Floats:
    x, indices, weights = np.asarray(x), np.asarray(indices), _floats(topk_weights)
    out = np.zeros((len(indices) // reduce_group_size, x.shape[1]))
    for i in np.flatnonzero(valid_rows_mask):
        out[i // reduce_group_size] += weights[i] * _floats(x[indices[i]])
    return out


def moe_sum_reduce(x: Any, routed_scaling_factor: float = 1.0) -> Floats:
    return _floats(x).sum(axis=1) * routed_scaling_factor


def ep_moe_pre_reorder(
    x: Any,
    src2dst: Any,
    topk_ids: Any,
    a1_scales: Any,
    start_expert_id: int,
    end_expert_id: int,
    *,
    use_per_token_if_dynamic: bool = False,
    out: Any = None,
    out_dtype: Any = None,
) -> Floats:
    """Not rounded; an fp8 `out_dtype` only saturates, and has NaN for infinity."""
    x, ids = _floats(x), np.asarray(topk_ids)
    rows = np.asarray(src2dst).reshape(ids.shape)
    scales = None if a1_scales is None else _floats(a1_scales).ravel()
    out_dtype = out_dtype if out is None else out.dtype
    limit = 448 if out_dtype is not None and np.dtype(out_dtype) == float8_e4m3fn else np.inf
    result = np.zeros((ids.size, x.shape[1])) if out is None else _floats(out)
    for token, slot in zip(
        *np.nonzero((max(start_expert_id, 0) <= ids) & (ids <= end_expert_id)), strict=True
    ):
        which = token if use_per_token_if_dynamic else ids[token, slot] - start_expert_id
        if 0 <= rows[token, slot] < len(result):
            row = x[token] / (1 if scales is None else scales[which])
            result[rows[token, slot]] = np.where(
                np.isinf(row) & (limit < np.inf), np.nan, row.clip(-limit, limit)
            )
    return result


def fused_add_rmsnorm(
    x: Any, residual: Any, weight: Any, eps: float = 1e-6, *, weight_offset: float = 0.0
) -> tuple[Floats, Floats]:
    summed = _floats(x) + _floats(residual)
    root_mean_square = np.sqrt(np.mean(summed**2, axis=-1, keepdims=True) + eps)
    return summed / root_mean_square * (_floats(weight) + weight_offset), summed
