"""Small inputs of the kinds that break MoE kernels, each with its answer worked out by hand."""

import jax.numpy as jnp
import numpy as np
import pytest

import tpu_moe
from tests.inputs import array, experts_returning, random_layer, routing_of, sample, scalar_experts, unit_rows
from tests.targets import as_floats, assert_close
from tpu_moe import Experts, activations, fused_moe_gmm, reference


def first_column(target, experts, ids, weights, *, on_input=False, **options):
    """The layer's column 0 on unit rows. The batch is padded to the size that other tests have compiled."""
    tokens = len(ids)
    padded_ids, padded_weights = np.full((12, 2), -1), np.zeros((12, 2))
    padded_ids[:tokens, : len(ids[0])], padded_weights[:tokens, : len(ids[0])] = ids, weights
    routing = routing_of(padded_ids, padded_weights, on_input)
    return as_floats(target.run(fused_moe_gmm, unit_rows(12, target.dtype), experts, routing, **options))[
        :tokens, 0
    ]


def assert_values(target, actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=reference.TOLERANCES[target.dtype], atol=0)


@pytest.mark.versions
def test_ids_outside_the_experts_contribute_nothing(target):
    y = first_column(target, experts_returning([1, 2, 3, 4], target.dtype), [[0, -1], [-1, -1], [4, 1]], 0.5)
    np.testing.assert_array_equal(y, [0.5, 0, 1])


@pytest.mark.decodes_weights
@pytest.mark.parametrize("activation_dtype", [None, "float8_e4m3fn"])
def test_nan_in_padding_rows_stays_there(target, activation_dtype):
    x, experts, _ = random_layer(0, target.dtype, tokens=4, num_experts=8)
    experts = target.pack(experts if activation_dtype is None else experts.quantize("fp8"))

    def layer(padding, valid):
        padded = x.at[2:].set(padding)
        routing = target.run(tpu_moe.route, padded[:, :8], 2, valid=valid)
        return as_floats(
            target.run(fused_moe_gmm, padded, experts, routing, activation_dtype=activation_dtype)
        )

    clean = layer(0, np.arange(4) < 2)
    assert clean[:2].all() and not clean[2:].any()
    np.testing.assert_array_equal(layer(jnp.nan, np.arange(4) < 2), clean)
    np.testing.assert_array_equal(layer(jnp.nan, np.full(4, True))[:2], clean[:2])


def test_an_unvisited_expert_may_hold_nan(target):
    x, experts, routing = random_layer(1, target.dtype)
    poisoned = Experts(*(weight.at[1].set(jnp.nan) for weight in (experts.gate, experts.up, experts.down)))
    skipped = np.asarray(routing.ids) == 1
    routing = routing_of(np.where(skipped, -1, routing.ids), np.where(skipped, np.nan, routing.weights))
    target.check(fused_moe_gmm, x, poisoned, routing)


@pytest.mark.parametrize(("tokens", "top_k"), [(0, 2), (3, 0)])
def test_no_tokens_or_no_routes(target, tokens, top_k):
    x, experts, routing = random_layer(2, target.dtype, tokens=tokens, top_k=top_k)
    with target.active():
        y = fused_moe_gmm(x, experts, routing, backend=target.backend)
    assert (y.shape, y.dtype) == ((tokens, 128), target.dtype) and not y.any()


def test_a_shard_with_no_tokens_gives_exact_zeros(target):
    y = target.run(fused_moe_gmm, *random_layer(3, target.dtype), expert_offset=4)
    np.testing.assert_array_equal(as_floats(y), 0)


def test_the_routed_scale_applies_once_and_not_to_the_shared_expert(target):
    routing = target.run(tpu_moe.route, jnp.zeros((1, 2), target.dtype), 2, scale=2.5)
    experts, shared = experts_returning([1, 1, 0, 0], target.dtype), experts_returning([10], target.dtype)
    np.testing.assert_array_equal(
        first_column(target, experts, routing.ids, routing.weights, shared=shared), 12.5
    )


def test_the_weight_on_the_input(target):
    y = first_column(target, scalar_experts([(1, 1, 1)] * 4, target.dtype), [[0]], 0.5, on_input=True)
    assert_values(target, y, 0.155615)


def test_the_down_bias_is_weighted_and_added_once(target):
    zeros, bias = jnp.zeros((4, 128, 128), target.dtype), np.repeat([[4], [8], [0], [0]], 128, axis=1)
    experts = Experts(zeros, zeros, zeros, down_bias=array(bias, target.dtype))
    np.testing.assert_array_equal(first_column(target, experts, [[0, 1]], [[0.25, 0.75]]), 7)


@pytest.mark.parametrize(
    ("activation", "expected"),
    [(activations.ClampedSwiglu(10), [-99.99546, -4.122307e-8]), ("swigluoai", [-41.99972])],
    ids=["DeepSeek-V4", "gpt-oss"],
)
def test_clamps(target, activation, expected):
    experts = scalar_experts([(20, -20, 1), (-20, 1, 1)] * 2, target.dtype, activation=activation)
    assert_values(target, first_column(target, experts, [[0], [1]], 1.0)[: len(expected)], expected)


@pytest.mark.parametrize("interleaved", sample([False, True], on_kernels=1))
@pytest.mark.parametrize("packed", sample([False, True], on_kernels=1))
def test_padding_does_not_move_the_split_of_gate_and_up(target, interleaved, packed):
    columns = np.tile([1, 2], 96) if interleaved else np.repeat([1, 2], 96)
    w1, w2 = (
        array(np.broadcast_to(columns, (1, 128, 192)), target.dtype),
        jnp.ones((1, 96, 128), target.dtype),
    )
    experts = Experts.from_fused(w1, w2, interleaved=interleaved)
    assert_values(
        target, first_column(target, target.pack(experts) if packed else experts, [[0]], 1.0), 140.363
    )


@pytest.mark.parametrize("tokens", sample([1, 17, 3], on_kernels=2))
def test_fewer_rows_than_a_tile(target, tokens):
    routing = routing_of(np.tile(np.arange(10), (tokens, 1)), 0.1)
    y = target.run(
        fused_moe_gmm, unit_rows(tokens, target.dtype), experts_returning(range(16), target.dtype), routing
    )
    assert_values(target, as_floats(y)[:, 0], 4.5)


@pytest.mark.dtypes("float16")
def test_float16_does_not_overflow_on_the_way(target):
    # Token 0's hidden value is 2^20. Token 1's experts return ±2^17, which its weights bring into range.
    triples = [(1024, 1024, 2**-10), (32, 4, 1024), (32, 4, -1024), (32, 2**-24, 1024)]
    ids, weights = [[0, -1], [1, 2], [3, -1]], [[1, 0], [0.5, 0.25], [1, 0]]
    y = first_column(target, scalar_experts(triples, "float16"), ids, weights)
    np.testing.assert_array_equal(y, [1024, 32768, 2**-9])


@pytest.mark.dtypes("float16")
def test_float16_keeps_small_hidden_values(target):
    x, experts, routing = random_layer(4, "float16")
    experts = Experts(experts.gate / 128, experts.up / 128, experts.down * 1024)
    assert_close(
        target.run(fused_moe_gmm, x, experts, routing),
        reference.fused_moe_gmm(x, experts, routing),
        "float16",
    )
