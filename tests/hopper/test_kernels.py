"""What the shared suite's small shapes do not reach: tall tiles, many tiles for a block, many sort blocks."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tpu_moe
from tests.inputs import normal, random_experts, random_routing
from tests.targets import Target, assert_close
from tpu_moe import reference
from tpu_moe_kernels.gpu import hopper
from tpu_moe_kernels.gpu.hopper.gmm import tiles
from tpu_moe_kernels.xla import XlaBackend

GPU = Target("hopper", dtype="bfloat16")
FP8 = jnp.float8_e4m3fn
FORMATS = {
    "bf16": (None, {}, None),
    "fp8-activations": ("fp8", {}, FP8),
    "fp8-channels-activations": ("fp8", {"block_shape": (None, 1)}, FP8),
    "fp8": ("fp8", {}, None),
    "int8-zeros": ("int8", {"block_shape": (64, 1), "zero_point": True}, None),
    "int4-zeros": ("int4", {"block_shape": (32, 1), "zero_point": True}, None),
    "int4": ("int4", {}, None),
    "int4-small-groups": ("int4", {"block_shape": (32, 1)}, None),
    "mxfp4": ("mxfp4", {}, None),
    "nvfp4": ("nvfp4", {}, None),
}


def skewed_layer(name, tokens, hidden=1024, intermediate=448, num_experts=24, top_k=4):
    format, options, activation_dtype = FORMATS[name]
    rng = np.random.default_rng(tokens)
    experts = random_experts(rng, num_experts, hidden, intermediate, "bfloat16", biases=True)
    experts = experts if format is None else experts.quantize(format, **options)
    routing = random_routing(rng, tokens, num_experts + 2, top_k, skew=1.0)
    return (normal(rng, (tokens, hidden), "bfloat16"), experts, routing), {
        "activation_dtype": activation_dtype
    }


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 3, 4001])
@pytest.mark.parametrize("name", FORMATS)
def test_short_and_tall_tiles_of_each_format(name, tokens):
    arguments, options = skewed_layer(name, tokens)
    first = GPU.check(tpu_moe.fused_moe_gmm, *arguments, **options)
    repeats = [tpu_moe.fused_moe_gmm(*arguments, **options).view(jnp.uint16) for _ in range(20)]
    assert all(jnp.array_equal(repeat, first.view(jnp.uint16)) for repeat in repeats)


def on_gpu(*values):
    return pytest.param(False, *values, marks=pytest.mark.gpu)


def interpreted(*values):
    return pytest.param(True, *values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("emulated", "tokens", "hidden", "intermediate", "gated", "dtype"),
    [
        on_gpu(9001, 1152, 1280, True, "bfloat16"),  # the last batches of scales are 1 and 2 steps long
        on_gpu(9001, 712, 456, False, "bfloat16"),
        on_gpu(2000, 2088, 384, True, "float16"),
        interpreted(140, 1152, 64, True, "bfloat16"),
    ],
)
def test_tall_fp8_tiles(emulated, tokens, hidden, intermediate, gated, dtype):
    rng, count = np.random.default_rng(0), 2 if emulated else 12
    experts = random_experts(rng, count, hidden, intermediate, dtype, biases=True, gated=gated)
    # Unlike scales, so that a row or a slice with its neighbour's shows.
    sizes = np.repeat(2.0 ** rng.uniform(-3, 1, (tokens, -(-hidden // 128))), 128, axis=1)[:, :hidden]
    x = (normal(rng, (tokens, hidden), "float32") * sizes).astype(dtype)
    routing = dataclasses.replace(random_routing(rng, tokens, count + 1, 2, skew=2.0), on_input=not gated)
    target, arguments = Target("hopper", emulated, dtype=dtype), (x, experts.quantize("fp8"), routing)
    with target.active():
        assert "by rows" in tpu_moe.explain(*arguments, activation_dtype=FP8)
    target.check(tpu_moe.fused_moe_gmm, *arguments, activation_dtype=FP8)


@pytest.mark.parametrize("emulated", [on_gpu(), interpreted()])
@pytest.mark.parametrize("name", ["bf16", "fp8-activations", "int4-small-groups"])
def test_one_token_needs_no_sort(emulated, name):
    (x, experts, _), options = skewed_layer(name, 1, hidden=128, intermediate=64, num_experts=4)
    ids = [[6, 2, -1, 3, 6, 7, 2**31 - 1, 4]]  # the shard has 3 to 6
    weights = [[0.5, np.nan, np.nan, 1.0, 0.25, np.inf, np.nan, 2.0]]
    arguments = x, experts, tpu_moe.Routing(jnp.asarray(ids), jnp.asarray(weights))
    target = dataclasses.replace(GPU, emulated=emulated)
    with target.active():
        assert "hopper_sort_routes" not in tpu_moe.explain(*arguments, **options)
    target.check(tpu_moe.fused_moe_gmm, *arguments, expert_offset=3, **options)


@pytest.mark.parametrize(("emulated", "rows"), [on_gpu(16), on_gpu(128), interpreted(8)])
@pytest.mark.parametrize("dtype", [jnp.int4, jnp.uint4, jnp.float4_e2m1fn])
@pytest.mark.parametrize("exponent_range", [(-90, 9), (-124, 122)], ids=["decoded", "extreme"])
def test_every_4_bit_code_is_rounded_once(emulated, rows, dtype, exponent_range):
    rng = np.random.default_rng(0)
    codes = jnp.asarray(rng.integers(0, 16, (1, 128, 64)), jnp.uint4).view(dtype)
    exponents = np.linspace(*exponent_range, 2 * 64).round().reshape(1, 64, 2).swapaxes(1, 2)
    scale = jnp.asarray(rng.uniform(1, 2, exponents.shape) * 2**exponents, jnp.bfloat16)
    picked = rng.permutation(128)[:rows]
    weight = tpu_moe.Quantized(codes, scale, block_shape=(64, 1))
    target = dataclasses.replace(GPU, emulated=emulated)
    result = target.run(tpu_moe.gmm, jnp.eye(128, dtype=jnp.bfloat16)[picked], weight, [rows])
    exact = np.asarray(codes[0]).astype(np.float32) * np.asarray(scale[0]).astype(np.float32).repeat(
        64, axis=0
    )
    np.testing.assert_array_equal(result, exact[picked].astype(jnp.bfloat16))


@pytest.mark.gpu
@pytest.mark.parametrize("width", [1030, 2880, 7168])
def test_a_large_sum_of_mostly_absent_rows(width):
    rng, routes = np.random.default_rng(0), 4100 * 3
    x = normal(rng, (500, width), "bfloat16").at[0].set(jnp.nan)
    valid = rng.random(routes) < 0.3
    indices = np.where(valid, rng.integers(1, 500, routes), 0).astype(np.int32)
    GPU.check(tpu_moe.ragged_gather_reduce, x, indices, rng.random(routes, np.float32), valid, 3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "top_k", "experts"), [(1, 1, 1), (333, 7, 100), (40_001, 10, 512), (3000, 8, 1500)]
)
def test_the_sort_is_stable(tokens, top_k, experts):
    ids = jnp.asarray(np.random.default_rng(0).zipf(1.1, (tokens, top_k)) % (experts + 9) - 1, jnp.int32)
    ours, xla = (
        backend.sort_routes(ids, experts, jnp.int32(0 if experts == 1 else 2))
        for backend in (hopper.HopperBackend(), XlaBackend())
    )
    np.testing.assert_array_equal(ours.group_sizes, xla.group_sizes)
    np.testing.assert_array_equal(ours.row_of_route, xla.row_of_route)
    filled = int(xla.group_sizes.sum())
    np.testing.assert_array_equal(ours.route_of_row[:filled], xla.route_of_row[:filled])


@pytest.mark.parametrize(
    ("emulated", "sizes", "depth", "width"),
    [on_gpu([700, 0, 3, 64, 1501, 130], 328, 576), interpreted([3, 0, 135], 72, 64)],
)
def test_gradients_of_long_groups_beside_rows_of_nan(emulated, sizes, depth, width):
    rng, rows = np.random.default_rng(0), sum(sizes)
    lhs, cotangent = (normal(rng, (rows + 5, n), "bfloat16").at[rows:].set(jnp.nan) for n in (depth, width))
    rhs = normal(rng, (len(sizes), depth, width), "bfloat16")
    with dataclasses.replace(GPU, emulated=emulated).active():
        d_lhs, d_rhs = jax.vjp(lambda a, b: tpu_moe.gmm(a, b, sizes, backend="hopper"), lhs, rhs)[1](
            cotangent
        )
    assert_close(d_lhs[:rows], reference.gmm(cotangent[:rows], rhs.swapaxes(1, 2), sizes), "bfloat16")
    left, right = (np.split(np.asarray(a, np.float64), np.cumsum(sizes))[:-1] for a in (lhs, cotangent))
    assert_close(d_rhs, np.stack([a.T @ b for a, b in zip(left, right, strict=True)]), "bfloat16")


@pytest.mark.slow
def test_the_interpreter_finds_no_race_over_several_heights_and_bands(monkeypatch):
    forced = tiles.Tiles(heights=(16, 40), consumers=2, splits=1, slabs=1, depth=64, blocks=2, stages=2)
    monkeypatch.setattr(tiles, "choose", lambda *_: forced)
    rng, sizes = np.random.default_rng(0), [9, 0, 71]
    lhs, rhs = normal(rng, (80, 136), "bfloat16"), normal(rng, (3, 136, 192), "bfloat16")
    dataclasses.replace(GPU, emulated=True).check(tpu_moe.gmm, lhs, rhs, sizes)


@pytest.mark.parametrize("seed", range(4))
def test_any_problem_gets_tiles_that_suit_the_kernel(seed):
    rng = np.random.default_rng(seed)
    for _ in range(25):
        rows, groups, depth, width = (int(2 ** rng.uniform(0, most)) for most in (20, 12, 14, 14))
        bits = int(rng.choice([4, 8, 16]))
        problem = tiles.Matmul(
            rows=rows,
            groups=groups,
            depth=depth,
            width=width,
            weights=int(rng.integers(1, 3)),
            weight_bits=bits,
            fp8_rows=bits == 8 and rng.random() < 0.5,
            fp8_out=rng.random() < 0.3,
            row_shares=(1, 0.125),
            whole_steps=None if bits == 16 else -(-depth // 128) * 128,
            sm_count=132,
        )

        def smem_bytes(t, problem=problem):
            return t.stages * t.depth * (2 * t.rows + t.columns * problem.weights * problem.weight_bits // 8)

        chosen = tiles.choose(problem, smem_bytes)
        assert all(height % 8 == 0 and 0 < height <= problem.tallest for height in chosen.heights)
        assert smem_bytes(chosen) <= tiles.SMEM_BYTES
        assert (problem.whole_steps or chosen.depth) % chosen.depth == 0
        assert not (problem.fp8_out and chosen.columns % 128)
