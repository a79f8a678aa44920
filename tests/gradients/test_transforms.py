"""What the back ends share: what is saved, `vmap`, odd arguments, and the errors."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

import tpu_moe
from tests.gradients import dense
from tests.inputs import normal, random_layer
from tests.targets import assert_close, step_names
from tpu_moe import Experts, Routing, fused_moe_gmm, reference
from tpu_moe_kernels.gpu.hopper import HopperBackend

T, H, WIDTH, E, K = 10, 48, 24, 5, 3


@pytest.fixture(scope="module")
def arguments():
    return random_layer(0, "float32", T, H, WIDTH, E, K)


def loss(x, experts, routing, layer=fused_moe_gmm, **options):
    return (layer(x, experts, routing, **options).astype(jnp.float32) ** 2).sum()


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def shapes_made(function, *arguments):
    jaxpr = jax.make_jaxpr(function)(*arguments).jaxpr
    return {variable.aval.shape for equation in equations(jaxpr) for variable in equation.outvars}


@pytest.mark.versions
@pytest.mark.parametrize("checkpoint", [False, True])
def test_a_scan_saves_only_x_the_routes_and_the_products(arguments, checkpoint):
    x, experts, routing = arguments
    layer = jax.checkpoint(fused_moe_gmm) if checkpoint else fused_moe_gmm

    def saved(x, stack):
        def model(x, stack):
            return jax.lax.scan(lambda x, experts: (layer(x, experts, routing), None), x, stack)[0]

        given = set(map(id, jax.tree.leaves(stack)))
        return [a for a in jax.tree.leaves(jax.vjp(model, x, stack)[1]) if id(a) not in given]

    arrays = jax.eval_shape(saved, x, jax.tree.map(lambda a: jnp.stack([a] * 7), experts))
    large = sorted(a.shape[1:] for a in arrays if a.size > 7 * T * K)
    assert large == [(T, H)] + [(T * K, WIDTH)] * (0 if checkpoint else 2)


@pytest.mark.versions
def test_the_gradient_of_a_vmap_is_one_call_for_all_the_examples(arguments):
    x, experts, routing = arguments
    xs = jnp.stack([x, -x, 2 * x, x / 2], axis=1)

    def total(experts, layer=fused_moe_gmm):
        return jax.vmap(functools.partial(loss, layer=layer), (1, None, None))(xs, experts, routing).sum()

    shapes = shapes_made(jax.grad(total), experts)
    assert (4 * T * K, WIDTH) in shapes and (4, E, H, WIDTH) not in shapes
    wanted = jax.jit(jax.grad(functools.partial(total, layer=dense.layer)))(experts)
    dense.assert_trees_close(jax.grad(total)(experts), wanted, "float32")


@pytest.mark.versions
def test_a_vmap_of_gradients_over_experts_too(arguments):
    x, experts, routing = arguments
    batch = jax.tree.map(lambda a: jnp.stack([a, -a]), (x, experts))
    actual, wanted = (
        jax.jit(jax.vmap(jax.grad(functools.partial(loss, routing=routing, layer=layer), (0, 1))))(*batch)
        for layer in (fused_moe_gmm, dense.layer)
    )
    dense.assert_trees_close(actual, wanted, "float32")


def test_vmap_of_the_router_and_of_a_gather():
    logits = normal(np.random.default_rng(1), (3, T, E), "float32")
    ids = jax.vmap(lambda logits: tpu_moe.route(logits, K).ids)(logits)
    np.testing.assert_array_equal(ids.reshape(-1, K), reference.route(logits.reshape(-1, E), K)[0])
    rows = jax.vmap(lambda x, indices: tpu_moe.ragged_gather(x, indices, 0, T))(logits, ids[..., 0])
    np.testing.assert_array_equal(rows, np.take_along_axis(np.asarray(logits), np.asarray(ids[..., :1]), 1))


def test_frozen_experts_cost_no_weight_gradient_and_nothing_scatters(arguments):
    x, experts, routing = arguments

    def everything(x, experts):
        routing = tpu_moe.route(x[:, :E], K)
        rows = tpu_moe.ragged_gather(x, routing.ids.ravel(), 0, T * K)
        x = tpu_moe.ragged_gather_reduce(rows, jnp.arange(T * K), routing.weights.ravel(), rows[:, 0] > 0, K)
        return loss(x, experts, routing, shared=experts) + tpu_moe.load_balancing_loss(x[:, :E], routing)

    trained = jax.make_jaxpr(jax.grad(everything, (0, 1)))(x, experts).jaxpr
    frozen = jax.make_jaxpr(jax.grad(loss))(x, experts, routing).jaxpr
    assert step_names(trained) - step_names(frozen) == {"xla_route", "xla_weight_gradient"}
    assert not [equation for equation in equations(trained) if "scatter" in equation.primitive.name]


def test_several_shared_experts_with_no_gate_and_a_router_in_bfloat16(arguments):
    x, experts, routing = arguments
    arguments, dy = (x, experts, Routing(routing.ids, routing.weights.astype("bfloat16")), experts), x[::-1]
    with jax.checking_leaks():
        _, actual = dense.pulled_back(lambda *a: fused_moe_gmm(*a[:3], shared=a[3]), arguments, dy)
    _, wanted = dense.expected(dense.layer, arguments, dy)
    assert actual[2].weights.dtype == "bfloat16"
    for gradient, expected, dtype in zip(
        actual, wanted, ["float32", "float32", "bfloat16", "float32"], strict=True
    ):
        dense.assert_trees_close(gradient, expected, dtype)


def test_padded_weights_get_gradients_of_their_own_layout():
    x, experts, routing = random_layer(2, "float32", T, 20, WIDTH, E, K, biases=True)
    packed = experts.packed_for(HopperBackend())
    gradient = jax.grad(loss, 1)(x, packed, routing)
    assert jax.tree.leaves(gradient)[0].shape == jax.tree.leaves(packed)[0].shape != experts.gate.shape
    wanted = jax.jit(jax.grad(functools.partial(loss, layer=dense.layer), 1))(x, experts, routing)
    for name in ("gate", "up", "down", "gate_bias", "up_bias", "down_bias"):
        dense.assert_trees_close(getattr(gradient, name), getattr(wanted, name), "float32")


def test_the_bias_of_quantised_experts_has_a_gradient(arguments):
    x, experts, routing = arguments
    quantised, bias = experts.quantize("int8"), jnp.ones((E, H))

    def biased(bias, experts, layer):
        return loss(x, Experts(experts.gate, experts.up, experts.down, down_bias=bias), routing, layer)

    gradient = jax.jit(jax.grad(biased), static_argnums=2)
    assert_close(
        gradient(bias, quantised, fused_moe_gmm),
        gradient(bias, quantised.dequantize(), dense.layer),
        "float32",
    )


@pytest.mark.parametrize(("tokens", "top_k"), [(0, K), (T, 0)])
def test_no_routes_give_zeros(arguments, tokens, top_k):
    x, experts, routing = arguments
    nothing = x[:tokens], experts, jax.tree.map(lambda a: a[:tokens, :top_k], routing)
    _, gradients = dense.pulled_back(fused_moe_gmm, nothing, jnp.ones((tokens, H)))
    assert [np.any(gradient) for gradient in jax.tree.leaves(gradients)] == [False] * 5


@pytest.mark.versions
def test_with_64_bit_types_enabled(arguments):
    def everything(x, experts):
        routing = tpu_moe.route(tpu_moe.ragged_gather(x[:, :E], [0] * T, 0, T), K)
        return loss(x, experts, routing, shared=experts) + tpu_moe.load_balancing_loss(x[:, :E], routing)

    with jax.enable_x64(True):
        gradients = jax.eval_shape(jax.grad(everything, (0, 1)), *arguments[:2])
    assert {gradient.dtype.name for gradient in jax.tree.leaves(gradients)} == {"float32"}


def twice(function):
    return jax.grad(lambda x: jax.grad(function)(x).sum())


@pytest.mark.versions
@pytest.mark.parametrize(
    ("transform", "options", "message"),
    [
        (jax.jacfwd, {}, "fused_moe_gmm has no forward mode"),
        (lambda f: lambda x: jax.jvp(f, (x,), (x,)), {}, "has no forward mode.*use jax.grad"),
        (twice, {}, "fused_moe_gmm cannot be differentiated twice"),
        (jax.hessian, {}, "fused_moe_gmm cannot be differentiated twice"),
        (jax.grad, {"activation_dtype": jnp.float8_e4m3fn}, "leave activation_dtype out to train"),
    ],
)
def test_what_is_unsupported_says_so(arguments, transform, options, message):
    x, experts, routing = arguments
    with pytest.raises(NotImplementedError, match=message):
        transform(lambda x: loss(x, experts, routing, **options))(x)


@pytest.mark.parametrize("format", ["fp8", pytest.param("int8", marks=pytest.mark.slow)])
def test_a_quantised_weight_has_no_gradient(arguments, format):
    x, floats, routing = arguments
    experts = floats.quantize(format)
    functions = {
        "experts": lambda experts: loss(x, experts, routing),
        "shared": lambda experts: loss(x, floats, routing, shared=experts),
        "rhs": lambda experts: tpu_moe.gmm(x, experts.up, [2] * E).sum(),
    }
    for name, function in functions.items():
        with pytest.raises(NotImplementedError, match=f"gradient of {name} .* quantised weight has none"):
            jax.eval_shape(jax.grad(function, allow_int=True), experts)


def test_the_reorder_has_no_gradient(arguments):
    x, _, routing = arguments
    with pytest.raises(NotImplementedError, match="ep_moe_pre_reorder cannot be differentiated; pass"):
        jax.grad(lambda x: tpu_moe.ep_moe_pre_reorder(x, np.arange(T * K), routing.ids, None, 0, E).sum())(x)


def test_an_activation_cannot_hold_a_traced_value(arguments):
    x, experts, routing = arguments

    def scaled(alpha):
        return loss(x, Experts(None, experts.up, experts.down, activation=lambda up: alpha * up), routing)

    with pytest.raises(TypeError, match="activation closes over a traced array"):
        jax.grad(scaled)(2.0)


@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrtsoftplus"])
def test_the_load_balancing_loss(score):
    logits, valid = normal(np.random.default_rng(3), (T, E), "float32"), np.arange(T) > 1

    def balance(logits):
        return tpu_moe.load_balancing_loss(
            logits, tpu_moe.route(logits, K, score=score, valid=valid), score=score
        )

    def formula(logits):
        ids, shares = reference.route(logits[valid], E, score=score)
        mean_shares = np.bincount(ids.ravel(), shares.ravel()) / valid.sum()
        return E * np.bincount(ids[:, :K].ravel(), minlength=E) / ids[:, :K].size @ mean_shares

    value, gradient = jax.jit(jax.value_and_grad(balance))(logits.at[0].set(jnp.nan))
    point, steps = np.float64(logits), 1e-6 * np.eye(T * E).reshape(-1, T, E)
    slopes = [(formula(point + step) - formula(point - step)) / 2e-6 for step in steps]
    assert value == pytest.approx(formula(point), rel=1e-5)
    assert_close(gradient.ravel(), slopes, "float32")


@pytest.mark.parametrize(
    ("ids", "expected"), [([0, 1, 2, 3], 1), ([0, 0, 0, 0], 4), ([-1, 4, -1, 4], 0), ([], 0)]
)
def test_the_loss_runs_from_one_to_the_number_of_experts(ids, expected):
    ids = np.int32(ids)[:, None]
    logits = np.where(ids == np.arange(4), np.float32(99), 0)
    assert tpu_moe.load_balancing_loss(logits, Routing(ids, np.ones(ids.shape, np.float32))) == expected
