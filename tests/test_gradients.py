"""Gradients on every back end, against those that JAX finds for dense float32 code."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tpu_moe
from tests.gradients import dense
from tests.inputs import array, normal, random_experts, random_layer, routing_of, sample
from tests.targets import as_floats
from tests.test_quantization import gptq_weight
from tpu_moe import Experts, Routing, fused_moe_gmm


def gradients(target, operation, function, arguments, cotangent, backward=()):
    """The result and gradients of `function(run, *arguments)`, where `run` is `operation` on the target."""
    function = functools.partial(function, functools.partial(operation, backend=target.backend))
    run = jax.jit(lambda arguments, cotangent: dense.pulled_back(function, arguments, cotangent))
    return target.run_inside(operation, lambda: run(arguments, cotangent), backward)


def layer_gradients(target, arguments, dy, **options):
    def layer(run, x, experts, routing, shared=None):
        return run(x, experts, routing, shared=shared, **options)

    return gradients(target, fused_moe_gmm, layer, arguments, dy, ["weight_gradient"])


def check_layer(target, *arguments, dy=None, **options):
    dy = dense.cotangent_like(arguments[0]) if dy is None else dy
    actual = layer_gradients(target, arguments, dy, **options)
    options.pop("out_dtype", None)
    wanted = dense.expected(functools.partial(dense.layer, **options), arguments, dy)
    dense.assert_trees_close(actual, wanted, target.dtype)
    return actual


def fused(experts):
    w1, bias = (
        None if gate is None else jnp.concatenate([gate, up], axis=-1)
        for gate, up in ((experts.gate, experts.up), (experts.gate_bias, experts.up_bias))
    )
    return Experts.from_fused(w1, experts.down, w1_bias=bias, w2_bias=experts.down_bias)


@pytest.mark.dtypes("float32", "bfloat16", "float16")
def test_the_layer(target):
    x, experts, routing = random_layer(0, target.dtype, tokens=40)
    first = check_layer(target, x, experts, routing)
    if target.hardware:
        second = layer_gradients(target, (x, experts, routing), dense.cotangent_like(x))
        jax.tree.map(np.testing.assert_array_equal, first, second)


@pytest.mark.slow
def test_fused_weights_biases_and_sizes_that_nothing_divides(target):
    x, experts, routing = random_layer(1, target.dtype, 37, 200, 72, num_experts=5, top_k=3, biases=True)
    check_layer(target, x, fused(experts), routing)


@pytest.mark.slow
@pytest.mark.parametrize("gated", [False, True])
def test_weights_on_the_input(target, gated):
    x, experts, routing = random_layer(
        2, target.dtype, 40, 136, 72, gated=gated, biases=True, activation="gelu"
    )
    check_layer(target, x, experts, Routing(routing.ids, routing.weights.at[0, 0].set(0), on_input=True))


@pytest.mark.slow
def test_padding_other_shards_and_idle_experts(target):
    """Experts 2 to 5 are here, with a shared one. Expert 3 has no token, and all padding is NaN."""
    rng = np.random.default_rng(3)
    x, experts, _ = random_layer(3, target.dtype, tokens=40, biases=True)
    valid = np.arange(40) % 7 != 1
    ids = np.stack([rng.permutation([0, 2, 4, 5, 6])[:2] for _ in valid])
    routing = routing_of(np.where(valid[:, None], ids, -1), rng.uniform(0.2, 1, ids.shape))
    routing = dataclasses.replace(routing, valid=jnp.asarray(valid))
    shared, gate = random_experts(rng, 1, 128, 128, target.dtype), normal(rng, (40,), "float32")
    dy = dense.cotangent_like(x)
    wanted = dense.expected(
        functools.partial(dense.layer, expert_offset=2), (x, experts, routing, (shared, gate)), dy
    )

    def spoil(rows):
        return array(np.where(valid, as_floats(rows).T, np.nan).T, rows.dtype)

    routing = dataclasses.replace(routing, weights=spoil(routing.weights))
    actual = layer_gradients(
        target, (spoil(x), experts, routing, (shared, spoil(gate))), spoil(dy), expert_offset=2
    )
    dense.assert_trees_close(actual, wanted, target.dtype)
    assert not any(as_floats(gradient)[1].any() for gradient in jax.tree.leaves(actual[1][1]))


@pytest.mark.slow
@pytest.mark.dtypes("bfloat16", "float16")
def test_a_nan_reaches_only_its_own_token_and_experts(target):
    x, experts, _ = random_layer(4, target.dtype, tokens=40)
    routing, dy = routing_of([[0, 1]] * 20 + [[2, 3]] * 20, 0.5), dense.cotangent_like(x)
    _, clean = dense.expected(dense.layer, (x, experts, routing), dy)
    _, (dx, d_experts, _) = layer_gradients(target, (x.at[19, 0].set(jnp.nan), experts, routing), dy)
    others = jax.tree.map(lambda a: a[len(a) // 2 :], ((dx, d_experts), clean[:2]))
    dense.assert_trees_close(*others, target.dtype)
    assert np.isnan(as_floats(dx)).any(axis=1).tolist() == [token == 19 for token in range(40)]


@pytest.mark.slow
@pytest.mark.dtypes("float16")
def test_nothing_overflows_float16_on_the_way(target):
    x, experts, routing = random_layer(5, target.dtype, tokens=40)
    # Hidden values and their gradients pass 65504, as dy does, and the small route weights undo it.
    experts = Experts(experts.gate * 256, experts.up * 256, experts.down / 16)
    routing = Routing(routing.ids, routing.weights * 2.0**-28)
    check_layer(
        target,
        x,
        experts,
        routing,
        dy=2.0**17 * normal(np.random.default_rng(5), x.shape, "float32"),
        out_dtype="float32",
    )


@pytest.mark.decodes_weights
@pytest.mark.parametrize("format", sample(["int4", "fp8", "mxfp4", "act-order"], on_kernels=1))
def test_frozen_quantised_experts_pass_gradients_on(target, format):
    x, experts, routing = random_layer(6, target.dtype, tokens=40)
    if format == "act-order":
        experts = Experts(*(gptq_weight(np.random.default_rng(seed), 4, 128, 128) for seed in range(3)))
    with target.active():
        experts = experts.pack() if format == "act-order" else experts.quantize(format)

    def layer(run, x, routing, experts=experts):
        return run(x, experts, routing)

    dy, floats = dense.cotangent_like(x), experts.dequantize("float32")
    wanted = dense.expected(functools.partial(layer, dense.layer, experts=floats), (x, routing), dy)
    dense.assert_trees_close(gradients(target, fused_moe_gmm, layer, (x, routing), dy), wanted, target.dtype)


@pytest.mark.versions
@pytest.mark.slow
def test_checkpoint_scan_and_vmap(target):
    x, first, routing = random_layer(7, target.dtype, tokens=40)
    stack = jax.tree.map(lambda *a: jnp.stack(a), first, random_layer(8, target.dtype)[1])
    x, routing = jax.tree.map(lambda a: a.reshape(2, 20, -1), (x, routing))

    def model(run, x, stack, routing):
        layer = jax.vmap(run, in_axes=(0, None, 0))
        # The GPU interpreter works through ordered callbacks, which jax.checkpoint refuses.
        layer = layer if target.backend == "hopper" and target.emulated else jax.checkpoint(layer)
        return jax.lax.scan(lambda _, i: (None, layer(x, stack.layer(i), routing)), None, jnp.arange(2))[1]

    arguments, dy = (x, stack, routing), dense.cotangent_like(jnp.stack([x, x]))
    actual = gradients(target, fused_moe_gmm, model, arguments, dy, ["weight_gradient"])
    wanted = dense.expected(functools.partial(model, dense.layer), arguments, dy)
    dense.assert_trees_close(actual, wanted, target.dtype)


@pytest.mark.large
def test_a_layer_of_many_tiles(target):
    x, experts, routing = random_layer(9, target.dtype, 3000, 1024, 768, num_experts=16, top_k=4)
    check_layer(target, x, fused(experts), routing)


def check(target, operation, formula, arguments, *constants, backward=(), **options):
    """Compares `operation(*arguments, *constants)` with `formula(*arguments)`."""
    cotangent = dense.cotangent_like(
        jax.eval_shape(lambda *a: operation(*a, *constants, **options), *arguments)
    )
    actual = gradients(
        target, operation, lambda run, *a: run(*a, *constants, **options), arguments, cotangent, backward
    )
    dense.assert_trees_close(actual, dense.expected(formula, arguments, cotangent), target.dtype)
    return actual[1]


@pytest.mark.parametrize("dtype", sample([None, "float32"], on_kernels=1))
def test_gmm(target, dtype):
    """Groups 1 to 3 are here, and the second of them is empty."""
    rng, sizes = np.random.default_rng(10), [5, 150, 0, 131, 9]
    lhs, rhs, bias = (normal(rng, shape, target.dtype) for shape in ((300, 136), (3, 136, 200), (3, 200)))
    group = np.repeat(np.arange(6) - 1, [*sizes, 5])
    is_here = ((group >= 0) & (group < 3))[:, None]

    def gmm(run, lhs, rhs, bias):
        return run(lhs, rhs, sizes, group_offset=1, bias=bias, preferred_element_type=dtype)

    def formula(lhs, rhs, bias):
        products = jnp.einsum("ma,gab->mgb", lhs, rhs, precision="highest") + bias
        return jnp.where((group[:, None] == np.arange(3))[..., None], products, 0).sum(axis=1)

    d_out = normal(rng, (300, 200), dtype or target.dtype)
    wanted = dense.expected(formula, (lhs, rhs, bias), d_out)
    lhs, d_out = (jnp.where(is_here, rows, jnp.nan) for rows in (lhs, d_out))
    actual = gradients(target, tpu_moe.gmm, gmm, (lhs, rhs, bias), d_out, ["weight_gradient"])
    dense.assert_trees_close(actual, wanted, target.dtype)


@pytest.mark.parametrize("repeats", [70, 1])
@pytest.mark.slow
def test_ragged_gather(target, repeats):
    """Row 3 is taken `repeats` times and row 9 never. The unspecified rows' gradients are NaN."""
    rng = np.random.default_rng(11)
    x, indices = normal(rng, (10, 128), target.dtype), rng.permutation([3] * repeats + [*range(9)] * 2)
    d_out, end = normal(rng, (len(indices), 128), target.dtype), len(indices) - 1
    _, wanted = dense.expected(lambda x: x[indices[2:end]], (x,), d_out[2:end])
    d_out = d_out.at[np.array([0, 1, end])].set(jnp.nan)
    _, actual = gradients(
        target,
        tpu_moe.ragged_gather,
        lambda run, x: run(x, indices, 2, end),
        (x,),
        d_out,
        ["ragged_gather_reduce"],
    )
    dense.assert_trees_close(actual, wanted, target.dtype)


@pytest.mark.slow
def test_ragged_gather_reduce(target):
    """Row 0 is NaN, and only the invalid routes point at it."""
    rng = np.random.default_rng(12)
    x, weights = normal(rng, (30, 128), target.dtype), normal(rng, (60,), "float32")
    valid = rng.random(60) < 0.7
    indices = np.where(valid, rng.integers(1, 30, 60), 0)

    def formula(x, indices, weights):
        terms = jnp.where(valid[:, None], x[indices], 0) * weights[:, None]
        return terms.reshape(20, 3, 128).sum(axis=1)

    arguments = x.at[0].set(jnp.nan), indices, weights
    check(target, tpu_moe.ragged_gather_reduce, formula, arguments, valid, 3, backward=["ragged_gather"])


def test_moe_sum_reduce(target):
    arguments = normal(np.random.default_rng(13), (9, 3, 128), target.dtype), jnp.float32(2.5)
    check(target, tpu_moe.moe_sum_reduce, lambda x, factor: factor * x.sum(axis=1), arguments)


def test_fused_add_rmsnorm(target):
    rng = np.random.default_rng(14)
    arguments = tuple(normal(rng, shape, target.dtype) for shape in ((2, 9, 128), (2, 9, 128), (128,)))

    def formula(x, residual, weight):
        summed = x + residual
        return summed / jnp.sqrt((summed**2).mean(axis=-1, keepdims=True) + 0.1) * (weight + 1), summed

    check(target, tpu_moe.fused_add_rmsnorm, formula, arguments, 0.1, weight_offset=1.0)


SCORES = {
    "softmax": jax.nn.softmax,
    "sigmoid": jax.nn.sigmoid,
    "sqrtsoftplus": lambda logits: jnp.sqrt(jax.nn.softplus(logits)),
}


@pytest.mark.parametrize(
    ("score", "renormalize"), sample([(s, r) for s in SCORES for r in (True, False)], on_kernels=1)
)
def test_route(target, score, renormalize):
    """Token 0 is padding, and NaN. Expert 0 is masked with -inf, and expert 1's score underflows."""
    rng = np.random.default_rng(15)
    logits, valid = normal(rng, (20, 32), "float32"), np.arange(20) > 0
    bias = normal(rng, (32,), "float32", 0.01)
    options = {"score": score, "renormalize": renormalize, "groups": (4, 2), "scale": 2.5, "valid": valid}
    masked = logits.at[:, 0].set(-jnp.inf).at[:, 1].set(-200.0).at[0].set(jnp.nan)
    ids = tpu_moe.reference.route(masked.at[0].set(0), 4, bias=bias, **options)[0]

    def formula(logits, bias):
        weights = jnp.take_along_axis(SCORES[score](logits[:, 2:]), np.maximum(ids - 2, 0), axis=1)
        return 2.5 * valid[:, None] * weights / (weights.sum(axis=1, keepdims=True) if renormalize else 1)

    def weights(run, logits, bias):
        return run(logits, 4, bias=bias, **options).weights

    d_weights = normal(rng, (20, 4), "float32")
    actual = gradients(target, tpu_moe.route, weights, (masked, bias), d_weights)
    dense.assert_trees_close(actual, dense.expected(formula, (logits, bias), d_weights), "float32")
