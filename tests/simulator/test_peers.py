"""The simulator and the checker against kernels that are known to work on chips."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import sparse_core_peers
from tpu_moe_kernels.simulator import KernelFault, check_hardware_rules, simulate

pytestmark = pytest.mark.peers

CHIPS = ["v5p", "v6e", "v7x"]
REDUCES = [
    *[("tpu_inference", chip, dtype) for chip in CHIPS for dtype in (jnp.bfloat16, jnp.float32)],
    ("tokamax", "v7x", jnp.bfloat16),
]


def load(peer):
    return getattr(sparse_core_peers, peer)()


def routes(dtype, tokens, top_k, hidden, valid_share):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(512, hidden)).astype(dtype)
    indices = rng.integers(0, len(x), tokens * top_k, np.int32)
    return x, indices, rng.random(tokens * top_k, np.float32), rng.random(tokens * top_k) < valid_share


def assert_reduced(y, x, indices, weights, valid, top_k):
    terms = x.astype(np.float64)[indices] * (weights * valid)[:, None]
    expected = terms.reshape(-1, top_k, x.shape[1]).sum(1)
    rounding = 2**-8 if x.dtype == jnp.bfloat16 else 1e-6
    np.testing.assert_allclose(np.asarray(y, np.float64), expected, rtol=rounding, atol=1e-5)


@pytest.mark.parametrize("dtype", [jnp.int4, jnp.int8, jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("peer", ["tpu_inference", "tokamax"])
def test_gather_is_exact(peer, chip, dtype):
    rng = np.random.default_rng(0)
    x = rng.integers(-8, 8, (512, 512)).astype(dtype)
    indices = rng.integers(0, len(x), 400, np.int32)
    with simulate(chip) as run:
        y = load(peer).gather(x, indices, np.int32([3]), np.int32([338]))
    assert len(run.kernels) == 1
    np.testing.assert_array_equal(np.asarray(y)[3:338], x[indices[3:338]])


@pytest.mark.parametrize(("top_k", "valid_share"), [(8, 1.0), (5, 0.3)])
@pytest.mark.parametrize(("peer", "chip", "dtype"), REDUCES)
def test_gather_reduce_is_right(peer, chip, dtype, top_k, valid_share):
    arguments = (*routes(dtype, 128, top_k, 1024, valid_share), top_k)
    with simulate(chip, allow_rewrites=peer == "tpu_inference") as run:
        y = load(peer).gather_reduce(*arguments)
    assert len(run.kernels) == 1
    assert_reduced(y, *arguments)


def test_dense_gather_reduce_is_right():
    x, indices, weights, valid = routes(jnp.bfloat16, 2048, 8, 128, 1.0)
    with simulate("v7x") as run:
        y = sparse_core_peers.tpu_inference_dense_gather_reduce()(x, indices, weights.reshape(-1, 8), 8)
    assert len(run.kernels) == 1
    assert_reduced(y, x, indices, weights, valid, 8)


def test_the_reduce_that_rewrites_cells_is_refused_by_default():
    with pytest.raises(KernelFault, match="overlapping writes"), simulate("v7x"):
        load("tpu_inference").gather_reduce(*routes(jnp.bfloat16, 128, 8, 1024, 1.0), 8)


@pytest.mark.parametrize(("tokens", "top_k", "hidden"), [(8192, 10, 4096), (2048, 8, 7168)])
@pytest.mark.parametrize(("peer", "chip", "dtype"), REDUCES)
def test_hardware_rules_hold_at_production_sizes(peer, chip, dtype, tokens, top_k, hidden):
    def flat(dtype, size=tokens * top_k):
        return jax.ShapeDtypeStruct((size,), dtype)

    def both(x, indices, bound, weights, valid):
        rows = load(peer).gather(x, indices, bound, bound)
        return load(peer).gather_reduce(rows, indices, weights, valid, top_k)

    x = jax.ShapeDtypeStruct((tokens, hidden), dtype)
    arguments = (x, flat(jnp.int32), flat(jnp.int32, 1), flat(jnp.float32), flat(jnp.bool_))
    assert [kernel.on_sparse_core for kernel in check_hardware_rules(both, *arguments, chip=chip)] == [
        True
    ] * 2
