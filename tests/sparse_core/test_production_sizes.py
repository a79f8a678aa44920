"""Every kernel, version and lowering against NumPy, at production sizes on a TPU.

Each test also runs at a tiny size in the simulator, so that it still works when a TPU comes.
"""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tpu_moe_kernels.simulator import simulate
from tpu_moe_kernels.tpu import sparse_core as sc

BF16, F32 = jnp.bfloat16, jnp.float32
VERSIONS = ["v1", "v2"]
ON_A_CHIP = [  # tokens, hidden, top-k, the share of routes that are valid
    (1, 4096, 10, 1),
    (37, 2880, 4, 0.5),
    (2048, 7168, 8, 1),
    (2048, 4096, 10, 0),
    (8192, 4096, 10, 1 / 8),
    (65_536, 1024, 8, 1 / 64),
]
SIZES = [
    pytest.param((20, 256, 3, 0.5), id="simulated"),
    *(pytest.param(size, id=str(size), marks=pytest.mark.tpu) for size in ON_A_CHIP),
]


@pytest.fixture(params=sc.LOWERINGS)
def lowering(request):
    with sc.use_lowering(request.param):
        yield


@pytest.fixture(params=SIZES)
def routes(request, lowering):
    """(the hidden size, int32[T, K] rows in which the valid ones are a permutation)."""
    tokens, hidden, top_k, share = request.param
    rng = np.random.default_rng(0)
    valid = rng.random((tokens, top_k)) < share
    rows = np.full(valid.shape, -1, np.int32)
    rows[valid] = rng.permutation(valid.sum())
    with contextlib.nullcontext() if request.node.get_closest_marker("tpu") else simulate("v7x"):
        yield hidden, rows


def random_rows(count, hidden, dtype):
    values = np.random.default_rng(1).standard_normal((max(count, 1), hidden), np.float32)
    return (2 * values).clip(-7, 7).astype(dtype)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("dtype", [jnp.int4, jnp.float8_e4m3fn, BF16, jnp.float16, F32])
def test_gather(routes, dtype, version):
    hidden, rows = routes
    x = random_rows(len(rows), hidden, dtype)
    indices = np.random.default_rng(2).integers(0, len(x), rows.size, np.int32)
    start, end = min(3, rows.size - 1), min(3 + (rows >= 0).sum(), rows.size)
    out = sc.gather(jnp.asarray(x), indices, start, end, version=version)
    np.testing.assert_array_equal(np.asarray(out[start:end], F32), x[indices[start:end]].astype(F32))


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, BF16, F32])
@pytest.mark.slow
def test_gather_by_token(routes, dtype):
    hidden, rows = routes
    x = random_rows(len(rows), hidden, dtype)
    out = sc.gather_packed(jnp.asarray(x), rows)[: max(rows.max() + 1, 1)]
    out = out[:, :hidden] if dtype == F32 else sc.unpack_columns(out, dtype, hidden)
    np.testing.assert_array_equal(
        np.asarray(out, F32)[rows[rows >= 0]], x[np.nonzero(rows >= 0)[0]].astype(F32)
    )


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(
    ("source", "out_dtype"), [(F32, F32), (BF16, BF16), (BF16, F32), ("packed", BF16), ("packed", F32)]
)
def test_gather_reduce(routes, source, out_dtype, version):
    hidden, rows = routes
    x = random_rows(rows.max() + 1, hidden, F32 if source == F32 else BF16)
    weights = np.random.default_rng(2).random(rows.shape, np.float32)
    if source == "packed":
        words = sc.pack_columns(jnp.asarray(x), sc.packed_width(hidden))
        out = sc.gather_reduce_packed(words, rows, weights, hidden, out_dtype, version=version)
    else:
        out = sc.gather_reduce(jnp.asarray(x), rows, weights, out_dtype, version=version)

    expected = np.zeros((len(rows), hidden))
    for choice, weight in zip(rows.T, weights.T, strict=True):
        valid = choice >= 0
        expected[valid] += x[choice[valid]].astype(np.float64) * weight[valid, None]
    half_a_step = 2.0**-8 if out_dtype == BF16 else 1e-6  # a chip that truncates to bfloat16 fails this
    np.testing.assert_allclose(jax.device_get(out).astype(np.float64), expected, rtol=half_a_step, atol=2e-5)
