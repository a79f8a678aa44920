"""The reduces give the float32 sum rounded once, on 8 and 16 lanes, and read only valid routes.

The simulator raises if a cell of the output is written twice.
"""

import functools
import itertools

import jax.numpy as jnp
import numpy as np
import pytest

from tpu_moe_kernels.simulator import simulate
from tpu_moe_kernels.tpu import sparse_core as sc

VERSIONS = ["v1", "v2"]
BF16, F32 = jnp.bfloat16, jnp.float32
MASKS = {
    "all": lambda token, choice, draw: draw < 1,
    "none": lambda token, choice, draw: draw < 0,
    "random": lambda token, choice, draw: draw < 0.4,
    "rare": lambda token, choice, draw: draw < 0.01,
    "two": lambda token, choice, draw: choice < 2,
    "alternating": lambda token, choice, draw: (token + choice) % 2 == 0,
    "last_tokens": lambda token, choice, draw: token > 0.9 * token.max(),
}


def simulate_reduce(chip, version, source, out_dtype, x, rows, weights):
    with simulate(chip) as run:
        if source == "packed":
            words = sc.pack_columns(jnp.asarray(x, BF16), sc.packed_width(x.shape[1]))
            out = sc.gather_reduce_packed(words, rows, weights, x.shape[1], out_dtype, version=version)
        else:
            out = sc.gather_reduce(jnp.asarray(x, source), rows, weights, out_dtype, version=version)
    return out, run


def check_reduce(chip, version, source, out_dtype, tokens, top_k, columns, mask, source_rows=101):
    rng = np.random.default_rng(tokens)
    valid = MASKS[mask](*np.indices((tokens, top_k)), rng.random((tokens, top_k)))
    rows = np.where(valid, rng.integers(0, source_rows, valid.shape), -1).astype(np.int32)

    # Few enough bits that the float32 sum is exact in any order, and enough that bfloat16 must round it.
    x = rng.integers(-128, 128, (source_rows, columns)).astype(np.float32)
    weights = rng.integers(1, 64, valid.shape).astype(np.float32) / 64
    expected = np.zeros((tokens, columns), np.float32)
    np.add.at(expected, valid.nonzero()[0], x[rows[valid]] * weights[valid][:, None])
    weights[~valid] = np.nan
    x[np.setdiff1d(np.arange(source_rows), rows)] = np.nan

    out, run = simulate_reduce(chip, version, source, out_dtype, x, rows, weights)
    assert [kernel.name for kernel in run.kernels] == [f"ragged_gather_reduce_{version}"]
    assert out.dtype == out_dtype
    np.testing.assert_array_equal(np.asarray(out, F32), expected.astype(out_dtype).astype(F32))
    return run.kernels[0]


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(
    ("chip", "source", "out_dtype", "tokens", "top_k", "columns", "mask"),
    [
        pytest.param("v7x", BF16, BF16, 80, 5, 512, "random", marks=pytest.mark.versions),
        ("v7x", F32, F32, 105, 8, 128, "all"),
        ("v7x", BF16, F32, 50, 8, 8192, "rare"),
        ("v6e", BF16, BF16, 105, 8, 128, "two"),
        pytest.param("v6e", F32, F32, 168, 5, 512, "alternating", marks=pytest.mark.versions),
        ("v5p", BF16, BF16, 50, 8, 512, "none"),
        ("v5p", BF16, BF16, 3, 10, 1024, "all"),
        ("v6e", BF16, BF16, 17, 6, 2880, "random"),
        ("v7x", "packed", BF16, 100, 10, 1024, "random"),
        ("v6e", "packed", F32, 40, 4, 2816, "last_tokens"),
        ("v7x", "packed", BF16, 1, 1, 24, "all"),
    ],
)
def test_reduce_rounds_the_exact_sum_once(version, chip, source, out_dtype, tokens, top_k, columns, mask):
    check_reduce(chip, version, source, out_dtype, tokens, top_k, columns, mask)


@pytest.mark.parametrize(
    ("chip", "source", "out_dtype", "tokens", "top_k", "mask"),
    [
        ("v7x", "packed", BF16, 1610, 3, "random"),
        ("v6e", F32, F32, 1610, 2, "last_tokens"),
        ("v6e", BF16, BF16, 1200, 64, "rare"),  # several batches a subcore
    ],
)
def test_v2_streams_across_tiles(chip, source, out_dtype, tokens, top_k, mask):
    check_reduce(chip, "v2", source, out_dtype, tokens, top_k, 128, mask)


@pytest.mark.parametrize(
    ("chip", "version", "source", "out_dtype"),
    [("v7x", "v2", "packed", BF16), ("v6e", "v2", F32, F32), ("v6e", "v1", BF16, BF16)],
)
def test_routes_are_added_in_order_and_stay_in_their_token(chip, version, source, out_dtype):
    """Neighbouring tokens have every mix of route counts, and the longest outruns the ring."""
    rng = np.random.default_rng(0)
    counts = np.array(list(itertools.product([0, 1, 2, 3, 4, 5, 9, 100], repeat=2))).ravel()
    valid = rng.permuted(np.arange(100) < counts[:, None], axis=1)
    rows = np.where(valid, rng.integers(1, 64, valid.shape), -1).astype(np.int32)
    weights = rng.random(valid.shape, np.float32)
    x = rng.standard_normal((64, 256)).astype(BF16).astype(np.float32)
    x[:, 0] = -0.0  # a sum that began at zero would lose the sign
    x[0] = np.nan
    rows[::5][valid[::5]] = 0

    expected = np.zeros((len(rows), 256), np.float32)
    for token in np.flatnonzero(counts):
        terms = x[rows[token, valid[token]]] * weights[token, valid[token], None]
        expected[token] = functools.reduce(np.add, terms)
    out, _ = simulate_reduce(chip, version, source, out_dtype, x, rows, weights)
    np.testing.assert_array_equal(np.asarray(out, F32), expected.astype(out_dtype).astype(F32))
    np.testing.assert_array_equal(np.signbit(np.asarray(out, F32)), np.signbit(expected))


@pytest.mark.parametrize("version", VERSIONS)
def test_reduce_reads_only_valid_routes(version):
    idle, busy = (check_reduce("v7x", version, F32, F32, 20, 4, 512, mask, 3) for mask in ("none", "two"))
    assert busy.hbm_bytes_read - idle.hbm_bytes_read == 40 * 512 * 4
    assert idle.hbm_bytes_read <= 32 * 64 + 2 * 32 * 4 * 4
    assert idle.hbm_bytes_written == busy.hbm_bytes_written == 20 * 512 * 4


@pytest.mark.parametrize("version", VERSIONS)
def test_a_nan_stays_in_its_token_and_column(version):
    x = np.ones((4, 256), np.float32)
    x[1, 3], x[2, 200] = np.nan, np.inf
    rows = np.array([[0], [1], [2], [3]], np.int32)
    with simulate("v7x"):
        words = sc.pack_columns(jnp.asarray(x, BF16))
        packed = sc.gather_reduce_packed(words, rows, jnp.ones((4, 1)), 256, BF16, version=version)
        plain = sc.gather_reduce(jnp.asarray(x, BF16), rows, jnp.ones((4, 1)), BF16, version=version)
    np.testing.assert_array_equal(np.asarray(packed, F32), x)
    np.testing.assert_array_equal(np.asarray(plain, F32), x)
