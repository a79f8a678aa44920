"""There is one forward pass: training gives inference's bits, and the first matmul can save and add."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.inputs import normal, random_experts, random_layer, sample
from tests.targets import as_floats, assert_close
from tests.test_gradients import check_layer, fused
from tests.test_quantization import gptq_weight
from tpu_moe import Experts, activations, backends, fused_moe_gmm, reference
from tpu_moe_kernels.interface.backend import Problem
from tpu_moe_kernels.interface.operands import Epilogue


def layer_in(case, dtype, tokens, hidden=128, intermediate=128):
    """x, the experts, the routing and the options of one way to call the layer."""
    activation = "swigluoai" if case == "clamped" else "silu"
    x, experts, routing = random_layer(
        0, dtype, tokens, hidden, intermediate, biases=True, activation=activation
    )
    rng, sizes = np.random.default_rng(1), [(hidden, intermediate)] * 2 + [(intermediate, hidden)]
    if case in ("fp8", "int8", "int4", "mxfp4", "nvfp4"):
        experts = experts.quantize(case)
    elif case == "act-order":
        experts = Experts(*(gptq_weight(rng, 4, *size) for size in sizes))
    elif case == "fused, on the input":
        experts, routing = fused(experts), dataclasses.replace(routing, on_input=True)
    shared = random_experts(rng, 2, hidden, 64, dtype), routing.weights[:, 0]
    return x, experts, routing, {"shared": shared} if case == "shared" else {}


CASES = [
    "floats",
    "int4",
    "shared",
    "clamped",
    "fused, on the input",
    "act-order",
    "fp8",
    "int8",
    "mxfp4",
    "nvfp4",
]


def check_same_bits(target, x, experts, routing, options):
    experts = target.pack(experts)

    def layer(x):
        return fused_moe_gmm(x, experts, routing, backend=target.backend, **options)

    def loss(x, layer=layer):
        y = layer(x)
        return y.astype(jnp.float32).sum(), y

    # The GPU interpreter works through ordered callbacks, which jax.checkpoint refuses.
    rematerialised = layer if target.backend == "hopper" and target.emulated else jax.checkpoint(layer)
    plain = as_floats(target.run_inside(fused_moe_gmm, lambda: layer(x)))
    with target.active():
        np.testing.assert_array_equal(as_floats(jax.vjp(layer, x)[0]), plain)
        np.testing.assert_array_equal(
            as_floats(jax.jit(jax.grad(lambda x: loss(x, rematerialised), has_aux=True))(x)[1]), plain
        )


@pytest.mark.dtypes("bfloat16", "float16")
@pytest.mark.parametrize("case", sample(CASES, on_kernels=1))
def test_training_gives_the_bits_of_inference(target, case):
    check_same_bits(target, *layer_in(case, target.dtype, 7))


@pytest.mark.large
@pytest.mark.parametrize("tokens", [1, 30, 2000])
@pytest.mark.parametrize("case", ["floats", "int4", "clamped"])
def test_and_in_tiles_of_every_height(target, case, tokens):
    check_same_bits(target, *layer_in(case, target.dtype, tokens, 2048, 320))


@pytest.mark.slow
def test_the_gradient_of_one_token(target):
    x, experts, routing = random_layer(1, target.dtype, tokens=1, top_k=3, biases=True)
    check_layer(target, x, experts, routing)


KINKED = [
    "swigluoai",
    activations.ClampedSwiglu(10),
    activations.SwigluStep(5),
    "relu",
    "relu2",
    jax.nn.hard_tanh,
]


@pytest.mark.dtypes("bfloat16", "float16")
@pytest.mark.parametrize(
    "activation",
    sample([*KINKED, "silu", "gelu", "gelu_tanh"], on_kernels=1),
    ids=lambda a: getattr(a, "__name__", str(a)),
)
def test_gradients_on_both_sides_of_every_limit(target, activation):
    check_layer(target, *random_layer(2, target.dtype, tokens=256, gain=4.0, activation=activation))


@pytest.mark.parametrize(("format", "rows"), sample([(None, 11), ("int8", 11), (None, 300)], on_kernels=1))
def test_the_matmul_adds_a_term_and_returns_its_pre_activations(target, format, rows):
    rng, sizes = np.random.default_rng(3), [rows - 4, 0, 4]
    experts = random_experts(rng, 3, 136, 75, target.dtype, biases=True)
    experts = experts if format is None else experts.quantize(format)
    lhs, row_scale = normal(rng, (rows, 136), target.dtype), normal(rng, (rows,), "float32")
    addends = normal(rng, (rows, 75), target.dtype), normal(rng, (rows, 75), "float32")
    epilogue = Epilogue(lhs.dtype, jnp.multiply, row_scale, addends, saved_dtype=jnp.dtype("float32"))

    def multiply():
        backend = backends.choose(target.backend, Problem(("gmm",), lhs.dtype))
        return backend.gmm(lhs, tuple(experts.weights(backend, lhs.dtype)[:2]), jnp.int32(sizes), epilogue)

    with target.active():
        out, saved = jax.jit(multiply)()
    scaled, pairs = (
        as_floats(lhs) * as_floats(row_scale)[:, None],
        [(experts.gate, experts.gate_bias), (experts.up, experts.up_bias)],
    )
    gate, up = (
        reference.gmm(scaled, w, sizes, bias=b) + as_floats(a)
        for (w, b), a in zip(pairs, addends, strict=True)
    )
    assert_close(out, gate * up, target.dtype)
    assert_close(np.stack(saved), np.stack([gate, up]), "float32")
