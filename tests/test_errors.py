"""A wrong argument gives an error that names it, its value and the fix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tpu_moe
from tpu_moe import Experts, Quantized, Routing, activations, fused_moe_gmm, gmm, route


def ones(*shape, dtype="float32"):
    return np.ones(shape, jnp.dtype(dtype))


X, UP, DOWN, IDS = ones(5, 8), ones(3, 8, 4), ones(3, 4, 8), ones(5, 2, dtype="int32")
CODES, FLAT = ones(3, 96, 4, dtype="int8"), ones(6, dtype="int32")


def experts(**options):
    return Experts(UP, UP, DOWN, **options)


def stack():
    return Experts(UP[None], UP[None], DOWN[None])


def layer(x=X, weights=None, ids=IDS, **options):
    return fused_moe_gmm(
        x, experts() if weights is None else weights, Routing(ids, ones(*ids.shape)), **options
    )


def cast(weights, dtype, where=""):
    def leaf(path, array):
        return array.astype(dtype) if where in jax.tree_util.keystr(path) else array

    return jax.tree.map_with_path(leaf, weights)


def act_order():
    return Experts(UP, UP, Quantized(DOWN.astype(np.int8), ones(3, 2, 8), group_index=[1, 0, 1, 0]))


def reorder(scales=None, **options):
    return tpu_moe.ep_moe_pre_reorder(X, options.pop("src2dst", IDS), IDS, scales, 0, 3, **options)


ERRORS = [
    (lambda: Experts(UP, UP, UP), r"down has shape \(3, 8, 4\); pass \[E, I, H\].*\(3, 4, 8\)"),
    (lambda: Experts(DOWN, UP, DOWN), r"gate has shape \(3, 4, 8\); pass \[E, H, I\]"),
    (lambda: Experts(UP[0], UP[0], DOWN[0]), r"up has shape \(8, 4\); pass .*\[E, rows, columns\]"),
    (lambda: Experts(UP[:0], UP[:0], DOWN[:0]), r"up has shape \(0, 8, 4\); pass weights with no empty axis"),
    (lambda: Experts(UP, UP.astype(np.int8), DOWN), r"up has dtype int8; .*Quantized"),
    (lambda: Experts(UP, UP.astype(np.float16), DOWN), r"gate is float32, up is float16.*cast them"),
    (lambda: Experts(UP, "weights", DOWN), r"up is a str; pass a JAX or NumPy array"),
    (lambda: Experts(None, UP, DOWN, gate_bias=ones(3, 4)), r"gate_bias is given but gate is None"),
    (lambda: Experts(None, UP, DOWN, activation="swigluoai"), r"activation 'swigluoai' .*gate is None"),
    (lambda: experts(down_bias=ones(3, 4)), r"down_bias has shape \(3, 4\); .*\(3, 8\)"),
    (lambda: experts(activation="swish"), r"activation is 'swish'; use one of 'silu'"),
    (lambda: experts(activation=activations.ClampedSwiglu), r"activation is <class.*ClampedSwiglu\(10.0\)"),
    (lambda: activations.SwigluStep(-1), r"limit is -1.0; pass a positive"),
    (lambda: Experts.from_fused(UP, DOWN), r"w1 has shape \(3, 8, 4\); pass \[E, H, 2I\].*\(3, 8, 8\)"),
    (lambda: experts().layer(0), r"layer\(0\) needs a layer axis; stack"),
    (lambda: stack().layer(1), r"index is 1, but the stack has 1 layers"),
    (lambda: experts().append(experts(activation="gelu")), r"other is .*differs.*shared="),
    (lambda: experts().pack("cuda"), r"backend is 'cuda'; use one of None, 'tpu', 'hopper', 'xla'"),
    (lambda: experts().quantize("int3"), r"format is 'int3'; use one of 'fp8'"),
    (lambda: experts().quantize("int4", 32), r"block_shape is 32; pass \(rows, columns\)"),
    (lambda: experts().quantize("int4", (0, 1)), r"block_shape\[0\] is 0; pass 1 or more"),
    (lambda: experts().quantize("mxfp4", (16, 1)), r"block_shape is \(16, 1\), but mxfp4 .*leave it out"),
    (lambda: experts().quantize("fp8", zero_point=True), r"zero_point is True, but fp8 has none"),
    (lambda: act_order().quantize("fp8"), r"quantised already; call .dequantize"),
    (lambda: Quantized(UP, ones(3)), r"values.dtype is float32; use float8_e4m3fn or int8"),
    (lambda: Quantized(CODES, ones(3, 2, 4)), r"scale has shape \(3, 2, 4\).*in doubt; pass block_shape"),
    (
        lambda: Quantized(CODES, ones(3, 2, 4), block_shape=(32, 1)),
        r"block_shape=\(32, 1\).*needs \(3, 3, 4\)",
    ),
    (lambda: Quantized(CODES, ones(3, 4)), r"scale has shape \(3, 4\); .*\(3, row blocks, column blocks\)"),
    (lambda: Quantized(CODES, ones(3, 3, 4, dtype="uint8")), r"scale has dtype uint8; .*float8_e8m0fnu"),
    (lambda: Quantized(CODES, ones(3, 3, 4), ones(3, 3, 4)), r"zero_point has dtype float32; pass integers"),
    (
        lambda: Quantized(CODES, ones(3, 3, 4), CODES),
        r"zero_point has shape \(3, 96, 4\); pass the shape of scale",
    ),
    (lambda: Quantized(CODES, ones(3, 3, 4), group_index=CODES[..., 0]), r"group_index does not put 32 rows"),
    (lambda: route(X, 9), r"top_k is 9, but logits has 8 experts; pass 8 or fewer"),
    (lambda: route(X, 0), r"top_k is 0; pass 1 or more"),
    (lambda: jax.jit(route)(X, 2), r"top_k is .*make it a static argument"),
    (lambda: route(IDS, 1), r"logits.dtype is int32; use bfloat16 or float16 or float32"),
    (lambda: route(X, 2, score="tanh"), r"score is 'tanh'; use one of 'softmax', 'sigmoid', 'sqrtsoftplus'"),
    (lambda: route(X, 2, bias=ones(5)), r"bias has shape \(5,\); .*\(8,\)"),
    (lambda: route(X, 2, groups=(3, 1)), r"groups is \(3, 1\); pass a count that divides the 8 experts"),
    (lambda: route(X, 3, groups=(4, 1)), r"groups is \(4, 1\), which keeps fewer experts than top_k=3"),
    (lambda: route(X, 2, valid=ones(5)), r"valid has dtype float32; pass booleans"),
    (lambda: route(X, 2, on_input=True).with_shared(8, ones(5)), r"on_input is True; pass shared="),
    (lambda: layer(x=ones(5, 7)), r"x has shape \(5, 7\); .*\(5, 8\)"),
    (lambda: layer(x=ones(5, 8, dtype="int32")), r"x.dtype is int32; use bfloat16"),
    (
        lambda: layer(x=ones(5, 8, dtype="bfloat16")),
        r"x is bfloat16, but .* float32; .*experts.astype\(jnp.bfloat16\)",
    ),
    (lambda: layer(weights=(UP, UP, DOWN)), r"experts is a tuple; pass tpu_moe.Experts"),
    (lambda: layer(weights=stack()), r"experts is a stack of 1 layers; pick one with experts.layer"),
    (lambda: layer(weights=jax.tree.map(lambda a: a[0], experts())), r"experts is .*\[8, 4\].*same \[E\]"),
    (lambda: layer(shared=cast(experts(), "float16", "down")), r"shared's down is float16\); cast them"),
    (lambda: layer(weights=cast(act_order(), "float32")), r"values that were cast to float32; .*astype"),
    (lambda: layer(ids=IDS[:4]), r"routing.ids has shape \(4, 2\); .*\(5, 2\)"),
    (lambda: layer(ids=ones(5, 2)), r"routing.ids has dtype float32; pass integers"),
    (lambda: fused_moe_gmm(X, experts(), X), r"routing is a ndarray; pass tpu_moe.route"),
    (lambda: fused_moe_gmm(X, experts(), Routing(IDS, X)), r"routing.weights has shape \(5, 8\); .*\(5, 2\)"),
    (lambda: layer(shared=(experts(), ones(4))), r"shared's gate has shape \(4,\); .*\(5,\)"),
    (lambda: layer(expert_offset=-1), r"expert_offset is -1; pass 0 or more"),
    (lambda: layer(expert_offset=FLAT), r"expert_offset has shape \(6,\); pass one integer"),
    (lambda: layer(activation_dtype=jnp.int8), r"activation_dtype is int8; use float8_e4m3fn"),
    (lambda: layer(activation_dtype="fp8"), r"activation_dtype is 'fp8'; use float8_e4m3fn"),
    (
        lambda: layer(weights=act_order(), activation_dtype=jnp.float8_e4m3fn),
        r"act-order.*leave activation_dtype",
    ),
    (lambda: layer(out_dtype=jnp.float16), r"out_dtype is float16; use float32"),
    (
        lambda: tpu_moe.kernel_versions(gather_reduce="2").__enter__(),
        r"gather_reduce is '2'; use 'v1' or 'v2'",
    ),
    (lambda: tpu_moe.simulate("v9").__enter__(), r"chip='v9'.*v7x"),
    (
        lambda: tpu_moe.ragged_gather(X, IDS, 0, 1),
        r"indices has shape \(5, 2\); pass an array of shape \[N\]",
    ),
    (lambda: tpu_moe.ragged_gather(X, FLAT, 0.5, 1), r"start has dtype float32; pass integers"),
    (lambda: tpu_moe.ragged_gather(X, FLAT, 0, 1, version="v0"), r"version is 'v0'; use 'v1' or 'v2'"),
    (
        lambda: tpu_moe.ragged_gather_reduce(X, FLAT, ones(6), FLAT > 0, 4),
        r"reduce_group_size is 4; .*divisor",
    ),
    (lambda: tpu_moe.ragged_gather_reduce(X, FLAT, ones(5), FLAT > 0, 2), r"topk_weights has shape \(5,\)"),
    (lambda: gmm(X, DOWN, [1, 2, 2]), r"lhs has shape \(5, 8\); .*\(5, 4\)"),
    (lambda: gmm(X, UP, [2, 3]), r"group_sizes has shape \(2,\); .*\(3,\)"),
    (lambda: gmm(X, UP, [1, 2, 2], group_offset=1), r"group_sizes has 3 groups, too few.*group_offset=1"),
    (lambda: gmm(X.astype(np.float16), UP, [1, 2, 2]), r"lhs is float16, but rhs is float32; cast"),
    (lambda: tpu_moe.moe_sum_reduce(X), r"x has shape \(5, 8\); pass an array of shape \[T, K, H\]"),
    (lambda: reorder(ones(3)), r"a1_scales has shape \(3,\); .*end_expert_id=3 inclusive"),
    (lambda: reorder(ones(4), use_per_token_if_dynamic=True), r"a1_scales has shape \(4,\); .*each token"),
    (lambda: reorder(src2dst=FLAT), r"src2dst has shape \(6,\); .*\(5, 2\) or \(10,\)"),
    (lambda: reorder(out=X, out_dtype=jnp.float16), r"out_dtype is float16; use float32"),
    (lambda: tpu_moe.fused_add_rmsnorm(X, X[:4], ones(8)), r"residual has shape \(4, 8\); .*\(5, 8\)"),
    (lambda: tpu_moe.fused_add_rmsnorm(X, X, ones(5)), r"weight has shape \(5,\); .*\(8,\)"),
    (lambda: tpu_moe.fused_add_rmsnorm(X, X, ones(8), -1), r"eps is -1.0; pass zero or more"),
]


@pytest.mark.parametrize(("call", "message"), ERRORS, ids=[message[:32] for _, message in ERRORS])
def test_the_error_names_the_argument_and_the_fix(call, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        call()


@pytest.mark.versions
def test_explicitly_sharded_experts_ask_for_parallel():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("data",), axis_types=(jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh), pytest.raises(ValueError, match=r"experts is sharded as .*data.*pass parallel="):
        layer(weights=jax.device_put(experts(), jax.P(None, "data")))


def test_more_routes_than_int32_can_number_are_refused():
    ids, x = jax.ShapeDtypeStruct((2**29, 4), jnp.int32), jax.ShapeDtypeStruct((2**29, 8), jnp.float32)
    with pytest.raises(ValueError, match=r"routing\.ids holds 2147483648 routes.*split the batch"):
        tpu_moe.explain(x, experts(), Routing(ids, ids.update(dtype=jnp.float32)))


def test_a_frozen_layer_may_sit_inside_a_differentiated_function():
    gradient = jax.grad(lambda x: (x * layer(x=jax.lax.stop_gradient(x))).sum())(X)
    np.testing.assert_array_equal(gradient, layer())
