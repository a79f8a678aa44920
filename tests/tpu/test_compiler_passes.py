"""A sample of every TensorCore kernel, format, tile width and epilogue, through the compiler's passes."""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl

import tpu_moe
from benchmarks.compiler_passes import modules, run_passes
from benchmarks.compiler_passes.cases import CHIPS, Case
from tpu_moe import activations
from tpu_moe.shapes import LayerShape

pytestmark = pytest.mark.peers

FP8 = jnp.float8_e4m3fn
NARROW, WIDE, ODD = LayerShape(512, 128, 32, 4), LayerShape(1024, 512, 16, 2), LayerShape(456, 200, 6, 3)
WEIGHTS = [
    *((format, {}) for format in (None, "fp8", "int8", "int4", "mxfp4", "nvfp4")),
    ("fp8", {"block_shape": (None, 1)}),
    ("int4", {"block_shape": (64, 1), "zero_point": True}),
    ("int8", {"block_shape": (8, 1), "zero_point": True}),
]


def fp8(block):
    return {"activation_dtype": FP8, "activation_block": block}


CASES = {
    "formats": [
        Case(shape, tokens, *weights)
        for weights in WEIGHTS
        for shape, tokens in ((NARROW, 16), (ODD, 300), (WIDE, 1024))[: 2 if weights[1] else 3]
    ],
    "wide scale blocks": [
        Case(shape, 16, format, {"block_shape": block, "zero_point": format == "int8"})
        for format in ("fp8", "int8")
        for block in ((128, 128), (256, 256), (None, None), (128, None), (None, 128))
        for shape in (NARROW, ODD)
    ],
    "fp8 activations": [
        Case(NARROW, 16, "fp8", options=fp8(128)),
        Case(WIDE, 1024, "fp8", options=fp8(128)),
        Case(WIDE, 1, "fp8", {"block_shape": (None, 1)}, fp8(None)),
        Case(WIDE, 300, "mxfp4", options=fp8(256), version="v1"),
        Case(ODD, 300, options=fp8(256)),
        Case(ODD, 7, "int4", options=fp8(128), biases=True),
    ],
    "epilogues": [
        *(Case(NARROW, 16, activation=name) for name in activations.NAMED),
        Case(ODD, 7, biases=True, on_input=True, activation=activations.ClampedSwiglu(10)),
        Case(WIDE, 300, biases=True, activation=activations.SwigluStep(7), dtype=jnp.float32),
        Case(NARROW, 1, dtype=jnp.float32, router={"score": "sigmoid", "groups": (4, 2)}),
        Case(NARROW, 300, options={"out_dtype": jnp.float32}, router={"score": "sqrtsoftplus"}),
        Case(ODD, 300, version="one_hot"),
        Case(LayerShape(256, 200_000, 2, 1), 8, "int4"),  # the depth is in parts
    ],
    "gradients": [
        Case(NARROW, 16, training=True),
        Case(WIDE, 1024, training=True, biases=True, activation="swigluoai"),
        Case(ODD, 300, training=True, biases=True, on_input=True, version="v1"),
        Case(ODD, 300, training=True, dtype=jnp.float32),
        Case(NARROW, 300, "int4", training=True),
    ],
}


def refusals(named, chip):
    return [verdict for verdict in run_passes(list(dict.fromkeys(named)), chip) if verdict.refusal]


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("kind", CASES)
def test_the_layer(kind, chip):
    named = [module for case in CASES[kind] for module in case.modules(chip)]
    assert len(named) >= 2 * len(CASES[kind])
    assert not refusals(named, chip)


@pytest.mark.parametrize("chip", CHIPS)
def test_the_other_operations(chip):
    def operations(x, rows, weights):
        flat = rows.ravel(), weights.ravel()
        return (
            tpu_moe.fused_add_rmsnorm(x, x, x[0]),
            tpu_moe.moe_sum_reduce(jnp.stack([x, x, x], axis=1), 2.5),
            tpu_moe.ep_moe_pre_reorder(x, rows, rows, weights[:4, 0], 0, 3, out_dtype=FP8),
            [tpu_moe.ragged_gather(x.astype(dtype), flat[0], 0, 9) for dtype in (FP8, "float16", "int32")],
            tpu_moe.ragged_gather_reduce(x, *flat, flat[0] > 0, 3),
        )

    named = []
    for tokens, width, dtype in (5, 200, "bfloat16"), (300, 1024, "bfloat16"), (40, 640, "float32"):
        shapes = ((tokens, width), dtype), ((tokens, 3), "int32"), ((tokens, 3), "float32")
        named += modules(operations, *(jax.ShapeDtypeStruct(*shape) for shape in shapes), chip=chip)
    kernels = "add_rmsnorm", "sum_reduce", "scale_rows", "one_hot_gather", "one_hot_reduce"
    assert {name for name, _ in named} == {f"tensor_core_{kernel}" for kernel in kernels}
    assert not refusals(named, chip)


def test_the_passes_refuse_what_lowering_accepts():
    def read_unaligned(x, out):
        out[...] = x[:, pl.ds(pl.program_id(0) * 3, 128)]

    x = jax.ShapeDtypeStruct((8, 256), jnp.float32)
    call = pl.pallas_call(read_unaligned, x.update(shape=(8, 128)), grid=(2,), name="tensor_core_unaligned")
    assert refusals(modules(call, x, chip="v7x"), "v7x")


def test_scales_that_bfloat16_holds_take_fewer_operations():
    case = Case(LayerShape(1024, 256, 16, 2), 16, "fp8")
    x, experts, logits = case.arguments("v7x")
    narrowed = jax.tree.map(lambda a: a.update(dtype=jnp.bfloat16) if a.dtype == jnp.float32 else a, experts)
    named = [list(modules(case.layer, x, own, logits, chip="v7x"))[-2] for own in (narrowed, experts)]
    fewer, more = (verdict.operations for verdict in run_passes(named, "v7x", count=True))
    assert 0 < fewer < 0.95 * more
