"""The gathers move the right bits, on 8 and 16 lanes, and only the rows that they are asked for."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tpu_moe_kernels.simulator import simulate
from tpu_moe_kernels.tpu import sparse_core as sc
from tpu_moe_kernels.tpu.sparse_core.tiling import Chip

VERSIONS = ["v1", "v2"]
NOT_A_ROW = 2**30  # the simulator raises if a kernel follows it


def optimised(function, *arrays, **options):
    """Unoptimised, as `make test` compiles, a CPU's own padding of bfloat16 can change a NaN's bits."""
    call = functools.partial(function, **options)
    return jax.jit(call, compiler_options={"xla_backend_optimization_level": 3})(*arrays)


def random_bits(rng, shape, dtype):
    """Every bit pattern, NaNs included, as (the array, its bits)."""
    width = jax.dtypes.itemsize_bits(dtype)
    bits = jnp.asarray(rng.integers(0, 2**width, shape).astype(jnp.dtype(f"uint{width}")))
    return bits.view(dtype), np.asarray(bits)


def check_gather(chip, version, dtype, source_rows, columns, count, start, end):
    rng = np.random.default_rng(count)
    x, bits = random_bits(rng, (source_rows, columns), dtype)
    indices = np.full(count, NOT_A_ROW, np.int32)
    inside = slice(max(start, 0), max(end, 0))
    indices[inside] = rng.integers(0, source_rows, count)[inside]
    with simulate(chip) as run:
        out = optimised(sc.gather, x, indices, start, end, version=version)
    assert [kernel.name for kernel in run.kernels] == [f"ragged_gather_{version}"]
    assert (out.shape, out.dtype) == ((count, columns), dtype)
    np.testing.assert_array_equal(np.asarray(out.view(bits.dtype))[inside], bits[indices[inside]])
    return run.kernels[0]


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(
    ("chip", "dtype", "columns", "count", "start", "end"),
    [
        pytest.param("v7x", jnp.bfloat16, 512, 400, 3, 338, marks=pytest.mark.versions),
        ("v7x", jnp.float32, 128, 1024, 10, 422),
        ("v7x", jnp.int8, 2880, 32, 3, 28),
        ("v7x", jnp.int4, 128, 400, 3, 338),
        ("v6e", jnp.bfloat16, 8192, 32, 3, 28),
        pytest.param("v6e", jnp.float32, 512, 400, 3, 338, marks=pytest.mark.versions),
        ("v6e", jnp.int4, 512, 32, 3, 28),
        ("v5p", jnp.int8, 128, 1024, 10, 422),
    ],
)
def test_gather_is_exact_inside_the_range(version, chip, dtype, columns, count, start, end):
    check_gather(chip, version, dtype, 512, columns, count, start, end)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(
    ("chip", "dtype", "source_rows", "columns", "count"),
    [
        ("v7x", jnp.float16, 1, 1, 1),
        ("v6e", jnp.float8_e4m3fn, 33, 160, 45),
        ("v7x", jnp.int32, 5, 24, 9),
        ("v5p", jnp.bfloat16, 17, 130, 27),
    ],
)
def test_gather_takes_any_shape(version, chip, dtype, source_rows, columns, count):
    check_gather(chip, version, dtype, source_rows, columns, count, 0, count)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("chip", ["v6e", "v7x"])
def test_gather_reads_only_the_range(version, chip):
    random = np.sort(np.random.default_rng(0).integers(0, 71, (6, 2))).tolist()
    for start, end in [(0, 0), (5, 5), (40, 9), (17, 18), (16, 32), (15, 33), (-7, 99), *random]:
        kernel = check_gather(chip, version, jnp.bfloat16, 40, 1024, 70, start, end)
        rows = range(70)[max(start, 0) : end]
        word_row = 1024 * 4
        assert kernel.hbm_bytes_written == len({row // 2 for row in rows}) * word_row
        assert kernel.hbm_bytes_read // word_row == len(rows)  # the indices come to less than a row


def test_gather_of_more_indices_than_a_subcore_holds():
    check_gather("v7x", "v2", jnp.float32, 64, 128, 34_000, 5, 33_990)


def check_gather_packed(chip, dtype, columns, valid):
    rng = np.random.default_rng(columns)
    x, bits = random_bits(rng, (len(valid), columns), dtype)
    rows = np.where(valid, rng.permutation(valid.size).reshape(valid.shape), -1).astype(np.int32)
    with simulate(chip) as run:
        out = optimised(sc.gather_packed, x, rows)
    [kernel] = run.kernels
    assert kernel.name == "ragged_gather_v2"
    assert kernel.hbm_bytes_written == valid.sum() * out.shape[1] * 4
    if bits.itemsize == 4:
        assert out.dtype == dtype
        expected = np.pad(bits, ((0, 0), (0, -columns % 128)))
    else:
        expected = np.asarray(sc.pack_columns(x)).view(np.uint32)
    np.testing.assert_array_equal(np.asarray(out).view(np.uint32)[rows[valid]], expected[valid.nonzero()[0]])
    return kernel


@pytest.mark.parametrize(
    ("chip", "dtype", "tokens", "top_k", "columns", "share"),
    [
        pytest.param("v7x", jnp.bfloat16, 100, 10, 1024, 0.125, marks=pytest.mark.versions),
        ("v7x", jnp.bfloat16, 1, 1, 24, 1),
        ("v6e", jnp.bfloat16, 37, 6, 2880, 0.5),
        ("v5p", jnp.float8_e4m3fn, 50, 8, 640, 0.3),
        ("v6e", jnp.float32, 530, 3, 32, 0.6),
        ("v7x", jnp.bfloat16, 1500, 1, 256, 0.9),
        ("v6e", jnp.bfloat16, 1200, 64, 256, 0.01),  # several batches a subcore
    ],
)
def test_gather_by_token_fills_each_named_row(chip, dtype, tokens, top_k, columns, share):
    check_gather_packed(chip, dtype, columns, np.random.default_rng(0).random((tokens, top_k)) < share)


@pytest.mark.parametrize(("chip", "dtype"), [("v6e", jnp.int32), ("v7x", jnp.int32), ("v6e", jnp.bfloat16)])
def test_gather_by_token_goes_round_its_ring(chip, dtype):
    """Each subcore reads more word rows in one batch than the ring holds."""
    valid = np.random.default_rng(0).random((3600, 2)) < 0.8
    assert check_gather_packed(chip, dtype, 128, valid).gathers_in_flight >= 4


def test_gather_by_token_lists_the_routes_once_for_a_span_of_blocks(monkeypatch):
    valid = np.random.default_rng(0).random((64, 4)) < 0.5
    each_block = check_gather_packed("v7x", jnp.bfloat16, 1024, valid)
    monkeypatch.setattr(Chip, "blocks_in_span", lambda _, blocks, *args, **kwargs: blocks)
    once = check_gather_packed("v7x", jnp.bfloat16, 1024, valid)
    assert each_block.hbm_bytes_read - once.hbm_bytes_read == valid.size * 4


def test_gather_by_token_reads_each_routed_word_row_once():
    valid = np.zeros((64, 4), bool)
    idle = check_gather_packed("v7x", jnp.bfloat16, 1024, valid).hbm_bytes_read
    assert idle <= 32 * 64 + 2 * valid.size * 4
    valid[[4, 5, 41]] = True
    assert check_gather_packed("v7x", jnp.bfloat16, 1024, valid).hbm_bytes_read == idle + 2 * 1024 * 4


def test_packed_rows_have_the_documented_layout():
    x = jnp.arange(600, dtype=jnp.uint16).reshape(1, 600)
    words = sc.pack_columns(x)
    assert words.shape == (1, 384)
    assert words[0, jnp.array([5, 128 + 7, 256 + 87])].tolist() == [5 | 133 << 16, 263 | 391 << 16, 599]
    np.testing.assert_array_equal(sc.unpack_columns(words, jnp.uint16, 600), x)
