"""Every finite scale gives the right result, and a broken weight never passes for a number."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tpu_moe
from tests.gradients import dense
from tests.inputs import array, normal, random_layer, routing_of, sample
from tests.targets import as_floats, assert_close
from tpu_moe import Experts, Quantized, fused_moe_gmm, gmm, reference

FP4, FP8, E8M0 = jnp.float4_e2m1fn, jnp.float8_e4m3fn, jnp.float8_e8m0fnu
ROWS = 12  # few enough for the GPU interpreter of every JAX

# The codes, the scales, their block and the zero points.
FORMS = {
    "int4": (jnp.int4, jnp.bfloat16, (32, 1), None),
    "mxfp4": (FP4, E8M0, (32, 1), None),
    "fp8-blocks": (FP8, jnp.float32, (128, 128), None),
    "uint4-zero-points": (jnp.uint4, jnp.float32, (8, 1), jnp.uint4),
    "int8-groups": (jnp.int8, jnp.float32, (64, 1), None),
    "int8-channels": (jnp.int8, jnp.float32, (256, 1), None),
    "odd-blocks": (jnp.int4, jnp.float32, (12, 1), None),
}


def weight_of(form, exponents, count=1, **options):
    """`[count, 256, 128]`, with scales near `2 ** exponents(shape)`."""
    codes, scale_dtype, block, zero_dtype = FORMS[form]
    rng, shape = np.random.default_rng(0), (count, -(-256 // block[0]), 128 // block[1])
    low = 0 if codes == jnp.uint4 else -6
    values = array(rng.integers(low, low + 13, (count, 256, 128)).astype(np.float32), codes)
    fractions = 1.0 if scale_dtype == E8M0 else rng.uniform(1, 1.9, shape)
    scale = array(fractions * 2.0 ** np.broadcast_to(exponents(shape), shape), scale_dtype)
    zero_point = None if zero_dtype is None else array(rng.integers(4, 9, shape), zero_dtype)
    return Quantized(values, scale, zero_point, block_shape=block, **options)


def product(target, lhs, weight):
    sizes = [len(lhs) // weight.shape[0]] * weight.shape[0]
    actual = target.run(gmm, lhs, weight, sizes, preferred_element_type=jnp.float32)
    return as_floats(actual), reference.gmm(lhs, weight, sizes)


@pytest.mark.dtypes("bfloat16", "float16")
@pytest.mark.parametrize("form", sample(FORMS, on_kernels=2))
def test_each_expert_has_scales_of_its_own_size(target, form):
    """From each end of float32's range, with activations that bring the result back into it."""
    exponents = np.array([-127, -100, -45, -20, -6, 13, 45, 127])
    if target.dtype == "float16":
        exponents = exponents.clip(-110, 100)
    gains = 2.0 ** -exponents.clip(*(-10, 10) if target.dtype == "float16" else (-100, 100))
    weight = weight_of(form, lambda _: exponents[:, None, None], len(exponents))
    lhs = np.random.default_rng(1).standard_normal((len(gains), 256)) * gains[:, None]
    assert_close(*product(target, array(lhs, target.dtype), weight), target.dtype)


@pytest.mark.dtypes("bfloat16", "float16")
@pytest.mark.parametrize("form", sample(FORMS, on_kernels=1))
def test_neighbouring_scales_may_be_far_apart(target, form):
    """Each row meets one group, so each element of the result shows one scale."""
    spread = 20 if form == "odd-blocks" and target.dtype == "float16" else 200  # those are decoded whole
    weight = weight_of(
        form, lambda shape: np.random.default_rng(2).integers(-spread // 2, spread // 2, shape)
    )
    actual, expected = product(target, array(np.eye(256)[:: 256 // ROWS][:ROWS], target.dtype), weight)
    np.testing.assert_allclose(actual, expected, rtol=reference.TOLERANCES[target.dtype])


@pytest.mark.dtypes("float16")
@pytest.mark.parametrize(("scale", "size"), [(1e-6, 100.0), (1e4, 1e-3)])
def test_float16_results_from_weights_that_float16_cannot_hold(target, scale, size):
    weight = weight_of("int4", lambda _: np.log2(scale))
    target.check(gmm, normal(np.random.default_rng(3), (ROWS, 256), "float16", size), weight, [ROWS])


@pytest.mark.slow
@pytest.mark.parametrize("exponent", [-120, 118])
def test_a_global_scale_near_the_ends_of_float32(target, exponent):
    rng = np.random.default_rng(4)
    scale = array(2.0 ** (np.sign(exponent) * rng.integers(5, 9, (1, 16, 128))), FP8)
    weight = Quantized(weight_of("mxfp4", lambda _: 0).values, scale, global_scale=2.0**exponent)
    lhs = normal(rng, (ROWS, 256), target.dtype, 2.0 ** (-exponent // 2))
    assert_close(*product(target, lhs, weight), target.dtype)


def rescaled_layer(dtype, format, up, down):
    x, experts, routing = random_layer(5, dtype, tokens=6)
    gate, *others = (np.float32(matrix) for matrix in (experts.gate, experts.up, experts.down))
    floats = Experts(gate, others[0] * np.float32(up), others[1] * np.float32(down))
    return x, floats.astype("bfloat16").quantize(format, (32, 1)), routing


@pytest.mark.dtypes("bfloat16", "float16")
@pytest.mark.parametrize(
    ("format", "up", "down"),
    sample([("int4", 2.0**45, 2.0**-45), ("mxfp4", 1e-28, 1e28), ("fp8", 2.0**-45, 2.0**45)], on_kernels=2),
)
def test_a_layer_whose_projections_cancel_in_size(target, format, up, down):
    x, experts, routing = rescaled_layer(target.dtype, format, up, down)
    target.check(fused_moe_gmm, x, target.pack(experts), routing)


@pytest.mark.dtypes("bfloat16")
@pytest.mark.parametrize("ids", sample([[0, -1, 2], [1, 0, -1]], on_kernels=1), ids=str)
def test_one_token_whose_experts_may_have_extreme_scales(target, ids):
    x, experts, _ = random_layer(5, target.dtype, tokens=1)
    gains = jnp.array([1, 2.0**45, 1, 1], target.dtype)[:, None, None]
    experts = Experts(experts.gate, experts.up * gains, experts.down / gains).quantize("int4", (32, 1))
    target.check(fused_moe_gmm, x, target.pack(experts), routing_of([ids], 0.5))


@pytest.mark.slow
@pytest.mark.dtypes("bfloat16", "float16")
def test_the_gradient_through_extreme_scales(target):
    x, experts, routing = rescaled_layer(target.dtype, "int4", 2.0**45, 2.0**-45)
    layer = functools.partial(fused_moe_gmm, experts=target.pack(experts), backend=target.backend)
    dy, floats = dense.cotangent_like(x), experts.dequantize("float32")
    actual = target.run_inside(
        fused_moe_gmm, lambda: dense.pulled_back(lambda x, r: layer(x, routing=r), (x, routing), dy)
    )
    wanted = dense.expected(lambda x, r: dense.layer(x, floats, r), (x, routing), dy)
    dense.assert_trees_close(actual, wanted, target.dtype)


@pytest.mark.large
@pytest.mark.dtypes("bfloat16", "float16")
@pytest.mark.parametrize("form", ["int4", "mxfp4", "fp8-blocks", "uint4-zero-points"])
@pytest.mark.parametrize("rows", [1, 40, 3000])
def test_ordinary_and_extreme_experts_in_one_large_product(target, form, rows):
    weight = weight_of(form, lambda _: np.array([-6, 60, -7, -100])[:, None, None], 4)
    lhs = normal(np.random.default_rng(6), (4 * rows, 256), target.dtype)
    assert_close(*product(target, lhs, weight), target.dtype)


@pytest.mark.slow
@pytest.mark.dtypes("float16")
def test_fp8_activations_whose_hidden_values_pass_float16(target):
    x, experts, routing = random_layer(7, "float16")
    experts = Experts(experts.gate * 512, experts.up * 512, experts.down / 512)
    target.check(fused_moe_gmm, x, experts, routing, activation_dtype=FP8)


BROKEN = pytest.mark.parametrize("value", [np.nan, -np.inf])
EVERY_FORMAT = pytest.mark.parametrize("format", ["mxfp4", "int4", "int8", "nvfp4", "fp8"])


def broken_layer(dtype, value):
    x, experts, _ = random_layer(8, dtype, tokens=2)
    return (
        x,
        Experts(experts.gate, experts.up.at[1, 3, 5].set(value), experts.down),
        routing_of([[0], [1]], 1),
    )


@BROKEN
@EVERY_FORMAT
def test_quantize_refuses_a_broken_weight(format, value):
    with pytest.raises(ValueError, match="up holds NaN or infinity"):
        broken_layer("bfloat16", value)[1].quantize(format)


@pytest.mark.parametrize(
    ("format", "value"),
    sample([("mxfp4", np.inf), *((name, np.nan) for name in ("int4", "int8", "nvfp4", "fp8"))], on_kernels=1),
)
def test_under_jit_a_broken_weight_gives_nan_for_its_own_expert(target, format, value):
    x, experts, routing = broken_layer(target.dtype, value)
    with target.active():
        experts = jax.jit(lambda e: e.quantize(format, zero_point=format == "int8"))(experts)
    y = as_floats(target.run(fused_moe_gmm, x, experts, routing))
    assert np.isfinite(y[0]).all() and np.isnan(y[1]).all()


@pytest.mark.slow
@BROKEN
def test_rounding_rows_to_fp8_keeps_a_broken_value_visible(target, value):
    x, experts, routing = random_layer(9, target.dtype, tokens=2)
    x, rows = x.at[1, 7].set(value), np.arange(2)[:, None]
    y = as_floats(target.run(fused_moe_gmm, x, experts.quantize("fp8"), routing, activation_dtype=FP8))
    assert np.isfinite(y[0]).all() and np.isnan(y[1]).all()
    moved = as_floats(target.run(tpu_moe.ep_moe_pre_reorder, x, rows, rows, None, 0, 1, out_dtype=FP8))
    assert np.argwhere(np.isnan(moved)).tolist() == [[1, 7]]


def test_weights_as_large_as_float32_holds_can_have_zero_points():
    weight = np.tile(np.float32([3e38, -3e38, 1e38, 0])[:, None], (1, 1, 4))
    experts = Experts(None, weight, weight).quantize("int8", zero_point=True)
    assert_close(experts.up.dequantize(), weight, "bfloat16")


@EVERY_FORMAT
@pytest.mark.parametrize("backend", [None, "hopper", "tpu"])
def test_rounding_has_no_gradient(format, backend):
    x, experts, routing = random_layer(10, "float32")
    for use in (lambda q: q.dequantize().up, lambda q: fused_moe_gmm(x, q, routing)):
        with pytest.raises(NotImplementedError, match="stop_gradient"):
            jax.eval_shape(jax.grad(lambda e, use=use: use(e.quantize(format).pack(backend)).sum()), experts)


def test_a_straight_through_estimator_works():
    def loss(experts):
        rounded = experts.quantize("int4").dequantize().up
        return (experts.up + jax.lax.stop_gradient(rounded - experts.up)).sum()

    np.testing.assert_array_equal(jax.grad(loss)(random_layer(10, "float32")[1]).up, 1)


@pytest.mark.parametrize("count", [3, 4])
def test_a_zero_point_broadcasts_to_the_scale_as_that_is_given(count):
    values = np.full((count, 8, 4), 5, np.int8)
    by_column = Quantized(values, np.ones((count, 1, 4), np.float32), np.arange(4))
    np.testing.assert_array_equal(by_column.dequantize(), np.broadcast_to([5, 4, 3, 2], values.shape))
    by_expert = Quantized(values, np.ones(count, np.float32), np.arange(count))
    np.testing.assert_array_equal(by_expert.dequantize()[:, 0, :].T, [[5, 4, 3, 2][:count]] * 4)
