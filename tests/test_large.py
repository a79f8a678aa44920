"""Sizes at which 32-bit offsets overflow. They run on hardware, and are rule-checked without it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.inputs import normal, random_experts, random_routing
from tests.targets import CHIPS, assert_close
from tpu_moe import fused_moe_gmm, gmm, ragged_gather_reduce, reference
from tpu_moe_kernels.simulator import check_hardware_rules

TOKENS, TOP_K, HIDDEN = 37_450, 8, 7168
MATRICES, ROWS = (257, 2048, 4096), 32_769  # matrix 256 starts at element 2^31


def on_device(shape, dtype):
    return jax.random.normal(jax.random.key(0), shape, dtype)


def long_batch(dtype):
    rng = np.random.default_rng(0)
    return random_experts(rng, TOP_K, HIDDEN, 128, dtype), random_routing(rng, TOKENS, TOP_K, TOP_K)


@pytest.mark.large
def test_the_last_rows_of_a_long_batch(target):
    x, (experts, routing) = on_device((TOKENS, HIDDEN), target.dtype), long_batch(target.dtype)
    y = target.run(fused_moe_gmm, x, experts, routing)
    some = np.r_[:4, TOKENS - 12 : TOKENS]
    expected = reference.fused_moe_gmm(x[some], experts, jax.tree.map(lambda a: a[some], routing))
    assert_close(y[some], expected, target.dtype)


@pytest.mark.large
def test_a_matrix_past_the_first_two_billion_weights(target):
    lhs, last = on_device((ROWS, MATRICES[1]), target.dtype), on_device((1, *MATRICES[1:]), target.dtype)
    rhs = jnp.pad(last, ((256, 0), (0, 0), (0, 0)))
    out = target.run(gmm, lhs, rhs, [0] * 256 + [ROWS])
    assert_close(out[-8:], reference.gmm(lhs[-8:], last, [8]), target.dtype)


@pytest.mark.large
@pytest.mark.parametrize(("routes", "width", "top_k"), [(16384, 7168, 8), (20480, 4096, 10)])
def test_gather_reduce_at_production_sizes(target, routes, width, top_k):
    rng, x = np.random.default_rng(0), on_device((routes, width), target.dtype)
    indices, weights, valid = (
        rng.permutation(routes),
        normal(rng, routes, "float32"),
        rng.random(routes) < 0.5,
    )
    out = target.run(ragged_gather_reduce, x, indices, weights, valid, top_k)
    tail = slice(-64 * top_k, None)
    expected = reference.ragged_gather_reduce(
        x[indices[tail]], np.arange(64 * top_k), weights[tail], valid[tail], top_k
    )
    assert_close(out[-64:], expected, target.dtype)


@pytest.mark.parametrize("chip", CHIPS)
def test_they_keep_a_tpus_rules(chip):
    def spec(*shape, dtype=jnp.bfloat16):
        return jax.ShapeDtypeStruct(shape, dtype)

    layer = check_hardware_rules(fused_moe_gmm, spec(TOKENS, HIDDEN), *long_batch("bfloat16"), chip=chip)
    assert [kernel.on_sparse_core for kernel in layer] == [False, True, False, False, True]
    arguments = spec(ROWS, MATRICES[1]), spec(*MATRICES), spec(MATRICES[0], dtype=jnp.int32)
    assert [kernel.name for kernel in check_hardware_rules(gmm, *arguments, chip=chip)] == ["tensor_core_gmm"]
