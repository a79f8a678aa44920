"""Quantised experts and fp8 activations, on every back end."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tpu_moe
from tests.inputs import array, normal, random_experts, random_layer, routing_of, sample, unit_rows
from tests.targets import as_floats, assert_close
from tpu_moe import Experts, Quantized, fused_moe_gmm, gmm, reference
from tpu_moe_kernels.xla import XlaBackend

pytestmark = pytest.mark.decodes_weights

FP8 = jnp.float8_e4m3fn

FORMATS = {
    "fp8-blocks": ("fp8", (128, 128), False),
    "int4-128": ("int4", (128, 1), False),
    "int4-32-zero-points": ("int4", (32, 1), True),
    "int8-channels": ("int8", (None, 1), False),
    "mxfp4": ("mxfp4", None, False),
    "nvfp4": ("nvfp4", None, False),
    "fp8-tensor": ("fp8", (None, None), False),
    "fp8-channels": ("fp8", (None, 1), False),
    "int8-64-zero-points": ("int8", (64, 1), True),
    "int4-channels": ("int4", (None, 1), False),
}


def quantized(experts, name):
    format, block_shape, zero_point = FORMATS[name]
    return experts.quantize(format, block_shape, zero_point=zero_point)


@pytest.mark.parametrize("name", sample(FORMATS, on_kernels=7, interpreted=2))
def test_each_format_at_widths_that_its_blocks_do_not_divide(target, name):
    x, experts, routing = random_layer(0, target.dtype, hidden=200, intermediate=136, biases=True)
    experts = target.pack(quantized(experts, name))
    target.check(fused_moe_gmm, x, experts, routing)
    with target.active():
        assert "weight_copy" not in tpu_moe.explain(x, experts, routing)


@pytest.mark.dtypes("float16", "float32")
@pytest.mark.parametrize(
    "name", sample(["int4-32-zero-points", "nvfp4", "fp8-blocks", "mxfp4"], on_kernels=1)
)
def test_formats_in_the_other_dtypes(target, name):
    x, experts, routing = random_layer(1, target.dtype)
    target.check(fused_moe_gmm, x, quantized(experts, name), routing)


@pytest.mark.parametrize(
    "name", sample(["mxfp4", "int4-32-zero-points", "fp8-blocks", "nvfp4"], on_kernels=1)
)
def test_packed_weights_keep_their_values_and_run_on_xla(target, name):
    x, experts, routing = random_layer(2, target.dtype, hidden=200, intermediate=136, biases=True)
    plain = quantized(experts, name).pack("xla")
    packed = target.pack(plain)
    for a, b in zip(*(jax.tree.leaves(e.dequantize("float32")) for e in (packed, plain)), strict=True):
        np.testing.assert_array_equal(as_floats(a), as_floats(b))
    y = fused_moe_gmm(x, packed, routing, backend="xla")
    assert_close(y, reference.fused_moe_gmm(x, plain, routing), target.dtype)


@pytest.mark.parametrize(
    "name", sample(["fp8-blocks", None, "int4-128", "fp8-channels"], on_kernels=2, interpreted=1)
)
def test_fp8_activations(target, name):
    x, experts, routing = random_layer(3, target.dtype, hidden=200, intermediate=136, biases=True)
    experts = target.pack(experts if name is None else quantized(experts, name))
    y = target.check(fused_moe_gmm, x, experts, routing, activation_dtype=FP8)
    assert reference.relative_error(y, reference.fused_moe_gmm(x, experts, routing)) > 2e-2


@pytest.mark.parametrize(
    ("block", "weight_block", "intermediate"),
    sample([(256, (None, 1), 384), (None, (128, 128), 200), (384, (256, 128), 640)], on_kernels=1),
    ids=str,
)
def test_wider_blocks_of_activations_share_a_scale(target, block, weight_block, intermediate):
    x, experts, routing = random_layer(0, target.dtype, hidden=640, intermediate=intermediate)
    experts = target.pack(experts.quantize("fp8", weight_block))
    y = target.check(fused_moe_gmm, x, experts, routing, activation_dtype=FP8, activation_block=block)
    # fp8's tolerance is wide, so also show that it is this rounding, and not that of 128 columns.
    own, other = (
        reference.relative_error(
            y, reference.fused_moe_gmm(x, experts, routing, activation_dtype=FP8, activation_block=columns)
        )
        for columns in (block, 128)
    )
    assert own < other / 2


@pytest.mark.parametrize("block", [0, 100, 192, -128, 128.0, True, "row"])
def test_a_bad_activation_block_is_named(block):
    with pytest.raises((ValueError, TypeError), match="activation_block is"):
        fused_moe_gmm(*random_layer(0, "float32"), activation_dtype=FP8, activation_block=block)


@pytest.mark.slow
def test_fp8_activations_with_a_shared_expert_and_weights_on_the_input(target):
    x, experts, routing = random_layer(4, target.dtype)
    shared = random_experts(np.random.default_rng(4), 1, 128, 256, target.dtype).quantize("fp8")
    routing = dataclasses.replace(routing, on_input=True)
    target.check(fused_moe_gmm, x, experts.quantize("fp8"), routing, shared=shared, activation_dtype=FP8)


def test_fp8_activations_of_zero_and_tiny_blocks(target):
    # The experts copy x: with a gate of 32, hidden is 32·x/32.
    identity = Quantized(array(np.eye(256)[None], FP8), np.ones((1, 2, 2), np.float32))
    gate = Quantized(array(np.zeros((1, 256, 256)), FP8), np.ones((1, 2, 2), np.float32))
    up = Quantized(identity.values, np.full((1, 2, 2), 1 / 32, np.float32))
    experts = Experts(gate, up, identity, gate_bias=np.full((1, 256), 32, np.float32))
    x = array([[0] * 256, [0] * 128 + [448, -7] * 64, [1e-37] * 256], target.dtype)

    y = as_floats(target.run(fused_moe_gmm, x, experts, routing_of([[0]] * 3, 1.0), activation_dtype=FP8))
    np.testing.assert_allclose(y[:2], as_floats(x)[:2], rtol=1e-6, atol=0)
    assert np.isfinite(y[2]).all()


def test_scale_blocks_along_the_depth(target):
    rhs = Quantized(array(np.ones((1, 384, 128)), FP8), np.array([[[1], [2], [4]]], np.float32))
    np.testing.assert_array_equal(as_floats(target.run(gmm, jnp.ones((1, 384), target.dtype), rhs, [1])), 896)


def test_act_order_is_not_read_sequentially(target):
    scale = np.repeat(np.array([[[1], [2], [4], [8]]], np.float16), 128, axis=2)
    rhs = Quantized(array(np.full((1, 128, 128), 9), "uint4"), scale, 8, group_index=np.arange(128) % 4)
    out = target.run(gmm, unit_rows(2, target.dtype, column=[1, 67]), rhs, [2])
    np.testing.assert_array_equal(as_floats(out), np.repeat([[2], [8]], 128, axis=1))


def gptq_weight(rng, count, rows, columns, bits=4):
    groups = -(-rows // 32)
    return Quantized(
        array(rng.integers(0, 2**bits, (count, rows, columns)), f"uint{bits}"),
        (rng.uniform(0.1, 0.3, (count, groups, columns)) * 2.0 ** (4 - bits) * rows**-0.5).astype(np.float16),
        2 ** (bits - 1),
        block_shape=(32, 1),
        group_index=np.stack([rng.permutation(rows) // 32 for _ in range(count)]),
    )


@pytest.mark.parametrize(
    ("fused", "packed", "bits"), sample([(False, True, 4), (True, False, 8), (True, True, 4)], on_kernels=1)
)
def test_act_order_in_the_layer(target, fused, packed, bits):
    rng = np.random.default_rng(5)
    x, _, routing = random_layer(5, target.dtype)
    down = gptq_weight(rng, 4, 80, 128, bits)
    if fused:
        experts = Experts.from_fused(gptq_weight(rng, 4, 128, 160, bits), down)
    else:
        experts = Experts(gptq_weight(rng, 4, 128, 80, bits), gptq_weight(rng, 4, 128, 80, bits), down)
    expected = reference.fused_moe_gmm(x, experts, routing)

    experts = target.pack(experts) if packed else experts
    assert_close(target.run(fused_moe_gmm, x, experts, routing), expected, target.dtype)
    np.testing.assert_array_equal(reference.fused_moe_gmm(x, experts, routing), expected)
    with target.active():
        assert ("weight_copy" in tpu_moe.explain(x, experts, routing)) != packed


def test_a_traced_group_index_with_uneven_groups_gives_nan():
    def product(group_index):
        rhs = Quantized(jnp.ones((1, 4, 2), jnp.int8), jnp.ones((1, 2, 2)), group_index=group_index)
        return gmm(jnp.ones((1, 4)), rhs, [1], backend="xla")

    assert jax.jit(product)(jnp.array([1, 0, 0, 1])).tolist() == [[4, 4]]
    assert jnp.isnan(jax.jit(product)(jnp.array([1, 0, 0, 0]))).all()


@pytest.mark.parametrize("interleaved", sample([False, True], on_kernels=1))
def test_a_scale_block_may_straddle_the_split_of_gate_and_up(target, interleaved):
    rng = np.random.default_rng(6)
    x, _, routing = random_layer(6, target.dtype)
    scale = rng.uniform(0.03, 0.2, (4, 1, 2)).astype(np.float32)
    w1 = Quantized(normal(rng, (4, 128, 192), FP8), scale, block_shape=(128, 128))
    w2 = Quantized(normal(rng, (4, 96, 128), FP8), np.full(4, 0.1, np.float32))
    y = target.run(
        fused_moe_gmm, x, target.pack(Experts.from_fused(w1, w2, interleaved=interleaved)), routing
    )

    w1, w2 = (np.stack([reference.dequantize(w, e) for e in range(4)]).astype(np.float32) for w in (w1, w2))
    gate, up = (w1[..., ::2], w1[..., 1::2]) if interleaved else np.split(w1, 2, axis=2)
    assert_close(y, reference.fused_moe_gmm(x, Experts(gate, up, w2), routing), target.dtype)


@pytest.mark.parametrize("name", FORMATS)
def test_quantize_rounds_to_nearest_and_clips_nothing(name):
    experts = random_layer(0, "float32", hidden=200, intermediate=136, biases=True)[1]
    weight = quantized(experts, name).up
    original = as_floats(experts.up[0])
    error = np.abs(reference.dequantize(weight, 0) - original)

    dtype = weight.values.dtype
    codes = np.arange(2 ** jax.dtypes.itemsize_bits(dtype), dtype=np.uint8).view(dtype)
    one_expert = jax.tree.map(lambda a: np.asarray(a)[:1], weight)
    for code in codes[np.isfinite(as_floats(codes))]:
        constant = jax.tree.map(
            lambda a, code=code: np.full_like(a, code) if a is one_expert.values else a, one_expert
        )
        assert (error <= np.abs(reference.dequantize(constant, 0) - original) + 1e-7).all()

    # Rounding noise alone, for normal weights. Clipping or a wasted bit would raise it.
    limit = {"fp8": 0.028, "int8": 0.008, "int4": 0.13, "mxfp4": 0.125, "nvfp4": 0.1}[FORMATS[name][0]]
    assert np.linalg.norm(error) / np.linalg.norm(original) < limit
    assert_close(weight.dequantize()[0], reference.dequantize(weight, 0), "float32")


@pytest.mark.parametrize("name", ["fp8-blocks", "int4-32-zero-points", "mxfp4", "nvfp4"])
def test_zero_weights_quantize_to_zero(name):
    zeros = jax.tree.map(jnp.zeros_like, random_layer(0, "float32", hidden=200, intermediate=136)[1])
    assert not any(leaf.any() for leaf in jax.tree.leaves(quantized(zeros, name).dequantize()))


def test_weights_stay_at_their_own_width():
    experts = random_layer(0, "bfloat16")[1]
    values = 3 * 4 * 128 * 128
    bits = {name: 8 * experts.quantize(name).nbytes / values for name in ("int8", "int4", "mxfp4")}
    assert bits == {"int8": 8.25, "int4": 4.125, "mxfp4": 4.25}
    assert experts.quantize("int4").dequantize().dtype == jnp.bfloat16


def test_quantize_rows_rounds_to_nearest():
    x = (
        normal(np.random.default_rng(7), (9, 300), "bfloat16")
        * jnp.logspace(-20, 20, 9, dtype="bfloat16")[:, None]
    )
    rows = XlaBackend().quantize_rows(x)
    decoded = as_floats(rows.values) * np.repeat(as_floats(rows.scale), 128, axis=1)[:, :300]
    # Compare distances, since a tie may go either way.
    x = as_floats(x)
    assert (np.abs(decoded - x) <= np.abs(reference.round_rows_to_fp8(x) - x) + 1e-6 * np.abs(x)).all()


@pytest.mark.versions
@pytest.mark.parametrize(("code_dtype", "block_shape"), [(FP8, (128, 128)), (jnp.int4, (32, 1))])
def test_scales_that_would_all_round_the_same_way(target, code_dtype, block_shape):
    """A weight's blocks often have like scales, whose rounding errors would add up and not cancel."""
    rng = np.random.default_rng(0)
    codes = array(rng.integers(-7, 8, (1, 256, 128)), "float32").astype(code_dtype)
    scales = jnp.full((1, 256 // block_shape[0], 128 // block_shape[1]), 1 + 2**-8 - 2**-13)
    lhs, rhs = normal(rng, (12, 256), target.dtype), Quantized(codes, scales)
    out = as_floats(target.run(gmm, lhs, rhs, [12], preferred_element_type=jnp.float32))
    expected = reference.gmm(lhs, rhs, [12])
    assert np.vdot(out, expected) / np.vdot(expected, expected) == pytest.approx(1, abs=2**-9)
