"""The stand-alone operations against the reference, on every back end."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.inputs import array, normal, sample
from tests.targets import SIMULATED, as_floats, assert_close
from tpu_moe import (
    ep_moe_pre_reorder,
    fused_add_rmsnorm,
    gmm,
    moe_sum_reduce,
    ragged_gather,
    ragged_gather_reduce,
    reference,
)


def check_gather(target, rng, rows, count, start, end, width, dtype):
    x = (
        array(rng.integers(-8, 8, (rows, width)), dtype)
        if "int" in dtype
        else normal(rng, (rows, width), dtype)
    )
    indices = rng.integers(0, rows, count)
    outside = (np.arange(count) < start) | (np.arange(count) >= end)
    indices[outside] = rng.choice([-1, 2**30], outside.sum())
    out = target.run(ragged_gather, x, indices, start, jnp.array([end]))
    assert (out.shape, out.dtype) == ((count, width), x.dtype)
    np.testing.assert_array_equal(
        as_floats(out)[start:end], reference.ragged_gather(x, indices, start, end)[start:end]
    )


GATHERS = [
    (32, 3, 28, 128, "bfloat16"),
    (400, 3, 338, 512, "int8"),
    (32, 3, 28, 2880, "float32"),
    (1024, 10, 422, 128, "int4"),
    (32, 3, 28, 8192, "bfloat16"),
    (400, 10, 10, 128, "float32"),
    (1024, 10, 422, 2880, "bfloat16"),
    (400, 3, 338, 8192, "int4"),
]


@pytest.mark.parametrize(
    ("count", "start", "end", "width", "dtype"), sample(GATHERS, on_kernels=6, interpreted=1)
)
def test_gather(target, count, start, end, width, dtype):
    check_gather(target, np.random.default_rng(count), 512, count, start, end, width, dtype)


@pytest.mark.parametrize("seed", sample(range(8), on_kernels=2))
def test_gather_of_random_shapes_and_ranges(target, seed):
    rng = np.random.default_rng(seed)
    rows, count, width = map(int, rng.integers(1, 200, 3))
    start, end = sorted(map(int, rng.integers(0, count + 1, 2)))
    check_gather(target, rng, rows, count, start, end, width, ("bfloat16", "int8", "float32")[seed % 3])


def test_gather_clamps_the_range_and_the_indices(target):
    x = normal(np.random.default_rng(0), (512, 128), "bfloat16")
    out = target.run(ragged_gather, x, np.tile([-7, 5, 512, 2**40], 8), -3, jnp.array([99]))
    np.testing.assert_array_equal(as_floats(out), as_floats(x)[np.tile([0, 5, 511, 511], 8)])


MASKS = {
    "all": lambda rng, slot: slot >= 0,
    "none": lambda rng, slot: slot < 0,
    "random": lambda rng, slot: rng.random(slot.shape) < 0.4,
    "two a token": lambda rng, slot: slot < 2,
    "alternating": lambda rng, slot: np.arange(slot.size) % 2 == 0,
}


def check_gather_reduce(target, rng, rows, routes, top_k, width, mask):
    valid = MASKS[mask](rng, np.arange(routes) % top_k)
    indices = np.where(valid, rng.integers(0, rows, routes), rng.choice([-1, 0, 2**30], routes))
    weights = np.where(valid, rng.random(routes), np.nan).astype(np.float32)
    target.check(
        ragged_gather_reduce, normal(rng, (rows, width), target.dtype), indices, weights, valid, top_k
    )


@pytest.mark.dtypes("bfloat16", "float16", "float32")
def test_gather_reduce_under_each_mask(target):
    for mask in MASKS:
        check_gather_reduce(target, np.random.default_rng(0), 401, 400, 5, 128, mask)


@pytest.mark.parametrize(
    ("routes", "top_k", "width"), sample([(840, 8, 512), (40, 5, 8192), (840, 5, 8192)], 2)
)
def test_gather_reduce_of_wide_rows(target, routes, top_k, width):
    check_gather_reduce(target, np.random.default_rng(1), 333, routes, top_k, width, "random")


@pytest.mark.parametrize("seed", sample(range(8), on_kernels=2, interpreted=1))
def test_gather_reduce_of_random_shapes(target, seed):
    rng = np.random.default_rng(seed)
    rows, tokens, top_k, width = map(int, rng.integers(1, [100, 40, 13, 300]))
    check_gather_reduce(target, rng, rows, tokens * top_k, top_k, width, "random")


def test_gather_reduce_never_multiplies_an_invalid_row(target):
    x = array(np.repeat([[1], [np.nan], [3], [np.inf]], 128, axis=1), target.dtype)
    out = target.run(ragged_gather_reduce, x, np.arange(4), [0.5, 0, 2, 0], [True, False, True, False], 2)
    np.testing.assert_array_equal(as_floats(out), np.repeat([[0.5], [6]], 128, axis=1))


@pytest.mark.dtypes("bfloat16")
@pytest.mark.parametrize(("top_k", "width"), sample([(10, 1024), (6, 128), (8, 128)], on_kernels=1))
def test_gather_reduce_of_ones_is_k(target, top_k, width):
    routes = 3 * top_k
    x = array(np.ones((routes, width)), "bfloat16")
    out = target.run(
        ragged_gather_reduce, x, np.arange(routes), np.ones(routes), np.full(routes, True), top_k
    )
    np.testing.assert_array_equal(as_floats(out), top_k)


@pytest.mark.parametrize("simulated", SIMULATED, ids=str)
def test_and_on_each_chip_and_kernel_version(simulated):
    test_gather_reduce_of_ones_is_k(simulated, top_k=10, width=1024)


@pytest.mark.dtypes("bfloat16")
def test_sums_round_once(target):
    # 256 + 1 is 256 in bfloat16, so only a float32 sum reaches 260.
    x = array(np.repeat([[256], [1], [1], [1], [1]], 128, axis=1), "bfloat16")
    out = target.run(ragged_gather_reduce, x, np.arange(5), np.ones(5), np.full(5, True), 5)
    np.testing.assert_array_equal(as_floats(out), 260)
    np.testing.assert_array_equal(as_floats(target.run(moe_sum_reduce, x[None])), 260)


@pytest.mark.versions
def test_gmm_with_empty_groups(target):
    rhs = array(np.ones((4, 128, 128)) * np.arange(1, 5)[:, None, None], target.dtype)
    out = target.run(gmm, array(np.ones((8, 128)), target.dtype), rhs, [3, 0, 0, 5])
    np.testing.assert_array_equal(as_floats(out), np.repeat([[128]] * 3 + [[512]] * 5, 128, axis=1))


@pytest.mark.parametrize("seed", sample(range(8), on_kernels=2))
def test_gmm_of_a_shard_of_random_groups(target, seed):
    rng = np.random.default_rng(seed)
    rows, depth, width, groups, offset = map(int, rng.integers([1, 8, 8, 1, 0], [600, 200, 200, 6, 3]))
    sizes = rng.multinomial(rows, rng.dirichlet(np.full(offset + groups + 2, 0.7)))[:-1]
    lhs, rhs = normal(rng, (rows, depth), target.dtype), normal(rng, (groups, depth, width), target.dtype)
    target.check(gmm, lhs, rhs, sizes, group_offset=offset, bias=normal(rng, (groups, width), "float32"))


def test_gmm_is_ragged_dot(target):
    rng = np.random.default_rng(0)
    lhs, rhs = normal(rng, (8, 128), target.dtype), normal(rng, (4, 128, 128), target.dtype)
    for sizes in ([2, 0, 3, 1], [0, 0, 0, 0], [5, 9, 2, 0]):
        options = {"group_sizes": jnp.array(sizes), "preferred_element_type": jnp.float32}
        expected = jax.lax.ragged_dot(lhs, rhs, precision="highest", **options)
        assert_close(target.run(gmm, lhs, rhs, **options), expected, "float32")


@pytest.mark.dtypes("bfloat16", "float16", "float32")
@pytest.mark.parametrize(
    "shape", sample([[33, 6, 200], [1, 1, 1], [300, 8, 1024]], on_kernels=1, interpreted=1), ids=str
)
def test_moe_sum_reduce(target, shape):
    target.check(moe_sum_reduce, normal(np.random.default_rng(0), shape, target.dtype), 2.5)


def test_moe_sum_reduce_with_a_traced_factor(target):
    target.check(
        moe_sum_reduce, normal(np.random.default_rng(0), (5, 3, 256), target.dtype), jnp.float32(0.3)
    )


def reorder_inputs(rng, tokens, width, top_k, dtype, per_token, num_experts=16):
    ids = rng.integers(0, num_experts, (tokens, top_k))
    scales = rng.uniform(0.2, 1, tokens if per_token else 16).astype(np.float32)
    return normal(rng, (tokens, width), dtype), rng.permutation(ids.size).reshape(ids.shape), ids, scales


REORDER_GRID = list(itertools.product((32, 64, 128), (512, 1024, 2048), (4, 8), (False, True)))


@pytest.mark.dtypes("bfloat16", "float16", "float32")
@pytest.mark.parametrize(
    ("tokens", "width", "top_k", "per_token"),
    # A stride that is coprime to the grid's length visits all of it, and spreads the first few.
    sample([REORDER_GRID[i * 23 % 36] for i in range(36)], on_kernels=2),
)
def test_pre_reorder_multiplies_by_the_float32_inverse(target, tokens, width, top_k, per_token):
    x, rows, ids, scales = reorder_inputs(
        np.random.default_rng(tokens), tokens, width, top_k, target.dtype, per_token
    )
    out = target.run(ep_moe_pre_reorder, x, rows, ids, scales, 0, 15, use_per_token_if_dynamic=per_token)

    inverses = np.float32(1) / (scales[:, None] if per_token else scales[ids])
    expected = np.zeros(out.shape, x.dtype)
    expected[rows] = np.asarray(x).astype(np.float32)[:, None] * inverses[:, :, None]
    np.testing.assert_allclose(as_floats(out), as_floats(expected), rtol=1e-5, atol=1e-5)


@pytest.mark.versions
@pytest.mark.parametrize("out_rows", [None, 50])
def test_pre_reorder_on_a_shard_keeps_the_other_rows(target, out_rows):
    rng = np.random.default_rng(0)
    x, rows, ids, scales = reorder_inputs(rng, 13, 200, 3, target.dtype, per_token=False, num_experts=8)
    out = None if out_rows is None else normal(rng, (out_rows, 200), target.dtype)
    assert {1, 2, 5, 6} <= set(ids.ravel())
    rows[tuple(np.argwhere(ids == 3)[0])] = 99
    target.check(ep_moe_pre_reorder, x, rows.ravel(), ids, scales[:4], 2, 5, out=out)


@pytest.mark.parametrize("scaled", sample([True, False], on_kernels=1))
def test_pre_reorder_saturates_in_fp8(target, scaled):
    x, rows, ids, _ = reorder_inputs(np.random.default_rng(0), 8, 256, 2, target.dtype, per_token=False)
    arguments = x * 300, rows, ids, np.full(16, 0.5, np.float32) if scaled else None, 0, 15
    out = target.run(ep_moe_pre_reorder, *arguments, out_dtype=jnp.float8_e4m3fn)
    expected = reference.ep_moe_pre_reorder(*arguments, out_dtype=jnp.float8_e4m3fn).astype(jnp.float8_e4m3fn)
    assert out.dtype == jnp.float8_e4m3fn and as_floats(out).max() == 448
    np.testing.assert_array_equal(as_floats(out), as_floats(expected))


@pytest.mark.dtypes("bfloat16", "float16", "float32")
@pytest.mark.parametrize(
    "shape", sample([[2, 9, 200], [3, 16384], [1, 1], [300, 2880]], 2, interpreted=1), ids=str
)
def test_add_rmsnorm(target, shape):
    rng = np.random.default_rng(0)
    x, residual = (normal(rng, shape, target.dtype, 300.0) for _ in range(2))  # the squares overflow float16
    weight = normal(rng, shape[-1], "float32" if len(shape) == 3 else target.dtype)
    normed, summed = target.check(fused_add_rmsnorm, x, residual, weight, 1e-5, weight_offset=1.0)

    exact = (as_floats(x) + as_floats(residual)).astype(np.float32)
    np.testing.assert_array_equal(as_floats(summed), as_floats(exact.astype(x.dtype)))
    if target.dtype != "float32":
        # Norming the rounded sum would change about a quarter of the elements.
        rounded_once = reference.fused_add_rmsnorm(x, residual, weight, 1e-5, weight_offset=1.0)[0].astype(
            x.dtype
        )
        assert np.mean(as_floats(normed) != as_floats(rounded_once)) < 0.01


def test_add_rmsnorm_of_zeros_is_zero(target):
    zeros = jnp.zeros((2, 9, 200), target.dtype)
    normed, _ = target.run(fused_add_rmsnorm, zeros, zeros, jnp.ones(200), 1e-5, weight_offset=1.0)
    np.testing.assert_array_equal(as_floats(normed), 0)


def test_empty_inputs(target):
    def empty(*shape, dtype=target.dtype):
        return jnp.zeros(shape, dtype)

    on, indices, ids = {"backend": target.backend}, empty(0, dtype="int32"), empty(0, 2, dtype="int32")
    with target.active():
        results = [
            ragged_gather(empty(4, 8), indices, 0, 0, **on),
            ragged_gather_reduce(empty(4, 8), indices, empty(0), empty(0, dtype="bool"), 2, **on),
            gmm(empty(0, 4), empty(2, 4, 8), [0, 0], **on),
            moe_sum_reduce(empty(0, 2, 8), **on),
            ep_moe_pre_reorder(empty(0, 8), ids, ids, None, 0, 3, **on),
            *fused_add_rmsnorm(empty(0, 8), empty(0, 8), empty(8), **on),
        ]
    assert {(result.shape, result.dtype.name) for result in results} == {((0, 8), target.dtype)}
