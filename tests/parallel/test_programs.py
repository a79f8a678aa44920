"""What the compiler is given, and what it makes of it: the expected collectives, and weights left alone."""

import math
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

import tpu_moe
from tests.inputs import normal, random_layer
from tests.parallel.meshes import compiled_collectives, split, spread
from tpu_moe import fused_moe_gmm, place, reference
from tpu_moe.shapes import LayerShape
from tpu_moe_kernels.simulator import chip_mesh

FP8 = jnp.float8_e4m3fn
QWEN = LayerShape.from_file(Path(__file__).parents[2] / "configs" / "Qwen3.5-397B-A17B.json")
TOKENS = 8192
slow = pytest.mark.slow


def block(parallel, **options):
    def run(x, logits, experts, shared, gate):
        routing = tpu_moe.route(logits, QWEN.top_k if logits.shape[1] > 16 else 2, parallel=parallel)
        return fused_moe_gmm(x, experts, routing, shared=(shared, gate), parallel=parallel, **options)

    return run


def headline(mesh, **options):
    """Qwen3.5-397B-A17B-FP8 with data-parallel attention: the block, and its arguments."""
    parallel = tpu_moe.Parallel(mesh, token_axis="e", expert_axis="e")

    def fp8_experts(count):
        sizes = QWEN.hidden, QWEN.intermediate
        matrices = (
            tpu_moe.Quantized(
                jax.ShapeDtypeStruct((count, rows, columns), FP8),
                jax.ShapeDtypeStruct((count, rows // 128, columns // 128), jnp.float32),
            )
            for rows, columns in (sizes, sizes, sizes[::-1])
        )
        return tpu_moe.Experts(*matrices)

    def per_token(width, dtype):
        return jax.ShapeDtypeStruct((TOKENS, width), dtype, sharding=parallel.sharding("e"))

    return block(parallel, **options), (
        per_token(QWEN.hidden, jnp.bfloat16),
        per_token(QWEN.num_experts, jnp.float32),
        place(fp8_experts(QWEN.num_experts), parallel),
        place(fp8_experts(1), parallel, shared=True),
        per_token(1, jnp.float32),
    )


def lowered_collectives(text):
    pattern = r'"stablehlo\.(all_\w+|reduce_scatter|collective_\w+)".*?\) -> tensor<([\dx]+)x(\w+)>'
    return [
        (kind, dtype, math.prod(map(int, shape.split("x"))))
        for kind, shape, dtype in re.findall(pattern, text, re.S)
    ]


def readers(jaxpr, variables):
    """The primitives that read `variables`, looking through calls and through those that only rename."""
    found, variables = set(), set(map(id, variables))
    for equation in jaxpr.eqns:
        positions = [i for i, variable in enumerate(equation.invars) if id(variable) in variables]
        if not positions:
            continue
        name, inner = equation.primitive.name, next(iter(jaxprs_in_params(equation.params)), None)
        if name in ("pvary", "reshard"):
            variables |= {id(equation.outvars[i]) for i in positions}
        elif name == "reshape" and equation.outvars[0].aval.shape[-1] == equation.invars[0].aval.shape[-1]:
            variables.add(id(equation.outvars[0]))  # regrouping whole rows moves nothing
        elif name in ("jit", "shard_map", "closed_call", "custom_vmap_call", "scan", "tpu_moe_call"):
            found |= readers(inner, [inner.invars[i] for i in positions])
        else:
            found.add(name)
    return found


def check_headline(mesh, platform, kernels, **options):
    function, arguments = headline(mesh, **options)
    traced = jax.jit(function).trace(*arguments)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert [kernel for kernel in kernels if kernel not in text] == []

    # Ids and weights, the shared expert's gate, and the tokens' scales if they have any.
    words = 2 * QWEN.top_k + 1 + (QWEN.hidden // 128 if options else 0)
    assert lowered_collectives(text) == [
        ("all_gather", "f8E4M3FN" if options else "bf16", TOKENS * QWEN.hidden),
        ("all_gather", "i32", TOKENS * words),
        ("reduce_scatter", "bf16", TOKENS // 8 * QWEN.hidden),
    ]
    jaxpr = traced.jaxpr.jaxpr
    matrices = [v for v in jaxpr.invars if v.aval.dtype == FP8]
    assert len(matrices) == 6
    assert readers(jaxpr, matrices) in ({"pallas_call"}, {"mpmd_map"})


@pytest.mark.parametrize(
    ("chip", "axis_type", "options"),
    [
        pytest.param("v7x", AxisType.Auto, {}, marks=pytest.mark.versions),
        pytest.param("v7x", AxisType.Explicit, {"activation_dtype": FP8}, marks=pytest.mark.versions),
        ("v6e", AxisType.Explicit, {}),
        ("v5p", AxisType.Auto, {}),
    ],
)
def test_the_headline_deployment_lowers_for_eight_tpus(chip, axis_type, options):
    kernels = "ragged_gather_v2", "tensor_core_gmm", "ragged_gather_reduce_v2"
    check_headline(chip_mesh(chip, {"e": 8}, axis_type), "tpu", kernels, **options)


@slow
@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the Hopper kernels need JAX 0.11.2")
@pytest.mark.parametrize(
    ("axis_type", "options"),
    [(AxisType.Explicit, {"activation_dtype": FP8}), (AxisType.Auto, {})],
)
def test_the_headline_deployment_lowers_for_eight_h100s(axis_type, options):
    device = AbstractDevice(device_kind="NVIDIA H100 80GB HBM3", num_cores=132, platform="gpu")
    mesh = AbstractMesh((8,), ("e",), (axis_type,), abstract_device=device)
    check_headline(mesh, "cuda", ("hopper_route", "hopper_gmm", "hopper_ragged_gather_reduce"), **options)


X = 16 * 24  # the elements of the small layer's x


@pytest.mark.parametrize(
    ("name", "explicit", "options", "expected"),
    [
        (
            "dp_attention",
            False,
            {},
            [("all-gather", "f32", X), ("all-gather", "s32", 80), ("reduce-scatter", "f32", X // 8)],
        ),
        pytest.param("dp", True, {}, [], marks=slow),
        pytest.param("ep_tp", False, {}, [("all-reduce", "f32", X)], marks=slow),
        pytest.param("dp_ep", False, {"reduce": False}, [], marks=slow),
        pytest.param(
            "dp_attention_tp",
            True,
            {},
            [
                ("all-gather", "f32", X // 2),
                ("all-gather", "s32", 40),
                ("all-reduce", "f32", X // 4),
                ("reduce-scatter", "f32", X // 4),
            ],
            marks=slow,
        ),
    ],
)
def test_the_partitioner_adds_no_collective(name, explicit, options, expected):
    x, experts, _ = random_layer(0, "float32", 16, hidden=24, intermediate=9, num_experts=5, biases=True)
    parallel = spread(name, explicit, **options)
    x, logits, gate = split(parallel, (x, np.ones((16, 5), np.float32), np.ones(16, np.float32)))
    weights = place(experts, parallel), place(experts, parallel, shared=True)
    assert compiled_collectives(block(parallel), x, logits, *weights, gate) == expected


def abstract_layer(tokens, dtype="float32", top_k=2, num_experts=8):
    def array(*shape, dtype=dtype):
        return jax.ShapeDtypeStruct(shape, dtype)

    experts = tpu_moe.Experts(*[array(num_experts, 128, 128)] * 3)
    return (
        array(tokens, 128),
        experts,
        tpu_moe.Routing(array(tokens, top_k, dtype="int32"), array(tokens, top_k)),
    )


def test_a_chunks_collectives_wait_for_no_matmul():
    parallel = spread("dp_attention", chunk_tokens=64)
    program = jax.make_jaxpr(lambda *a: fused_moe_gmm(*a, parallel=parallel))(*abstract_layer(512))

    def loops(jaxpr):
        for equation in jaxpr.eqns:
            for inner in jaxprs_in_params(equation.params):
                is_loop = equation.primitive.name == "scan" and "reduce_scatter" in str(inner)
                yield from [inner] if is_loop else loops(inner)

    (step,) = loops(program.jaxpr)
    after = {}  # for each value, the collectives and layers that it waits for
    stages = []
    for equation in step.eqns:
        waits = set().union(*(after.get(id(variable), ()) for variable in equation.invars))
        name = equation.params.get("name", equation.primitive.name)
        if equation.primitive.name == "custom_jvp_call" and "all_gather" in str(equation):
            name = "all_gather"  # that of the routes, which has a gradient of its own
        if name in ("all_gather", "fused_moe_gmm", "reduce_scatter"):
            assert not waits
            stages.append(name)
            waits = {name}
        after |= {id(variable): waits for variable in equation.outvars}
    assert sorted(stages) == ["all_gather", "all_gather", "fused_moe_gmm", "reduce_scatter"]


@slow
def test_chunks_bound_the_workspace():
    parallel = spread("dp_attention", chunk_tokens=256)

    def workspace(tokens):
        call = jax.jit(lambda *a: fused_moe_gmm(*a, parallel=parallel))
        return call.lower(*abstract_layer(tokens, top_k=4)).compile().memory_analysis().temp_size_in_bytes

    own_rows = (16384 - 1024) // 8 * 128 * 4
    assert workspace(16384) - workspace(1024) <= 2.5 * own_rows


@pytest.mark.parametrize(
    ("dtype", "devices", "top_k", "travels_as"),
    [("bfloat16", 256, 8, "bfloat16"), ("bfloat16", 16, 9, "float32"), ("float16", 2, 2, "float32")],
)
def test_explain_lists_the_collectives(dtype, devices, top_k, travels_as):
    mesh = AbstractMesh((devices,), ("e",), abstract_device=AbstractDevice("cpu", None, "cpu"))
    parallel = tpu_moe.Parallel(mesh, token_axis="e", expert_axis="e", gather_dtype=FP8)
    text = tpu_moe.explain(*abstract_layer(512, dtype, top_k, 256), parallel=parallel)
    steps = {step.kernel: step.detail for step in text.steps}
    assert steps["all_gather"] == "tokens as float8_e4m3fn, and their routes, over e"
    assert steps["reduce_scatter"] == f"{travels_as} over e"


@pytest.mark.versions
@pytest.mark.parametrize(
    ("name", "explicit", "is_told"), [("dp_ep", True, False), ("dp_ep", False, True), ("dp", False, False)]
)
def test_tokens_are_routed_where_they_are(name, explicit, is_told):
    parallel, rng = spread(name, explicit), np.random.default_rng(0)
    logits, valid = split(parallel, (normal(rng, (16, 8), "float32"), np.arange(16) < 13))
    bias = normal(rng, (8,), "float32")

    def route(logits, valid):
        return tpu_moe.route(logits, 2, bias=bias, valid=valid, parallel=parallel if is_told else None)

    assert compiled_collectives(route, logits, valid) == []
    ids, weights = reference.route(logits, 2, bias=bias, valid=valid)
    routing = route(logits, valid)
    np.testing.assert_array_equal(routing.ids, ids)
    np.testing.assert_allclose(routing.weights, weights, rtol=1e-5)
    assert routing.ids.sharding.is_equivalent_to(logits.sharding, 2)


def test_routing_a_token_count_that_the_mesh_does_not_divide():
    logits = normal(np.random.default_rng(1), (3, 7, 8), "float32")
    routing = tpu_moe.route(logits, 2, parallel=spread("dp", explicit=True))
    np.testing.assert_array_equal(routing.ids, reference.route(logits.reshape(21, 8), 2)[0].reshape(3, 7, 2))


def test_the_reader_of_programs_sees_a_copy_of_the_weights():
    x, experts, routing = abstract_layer(16, num_experts=9)
    parallel = spread("ep")
    jaxpr = jax.make_jaxpr(lambda e, *a: fused_moe_gmm(a[0], e, a[1], parallel=parallel))(
        experts, x, routing
    ).jaxpr
    assert readers(jaxpr, jaxpr.invars[:3]) == {"gather"}
