"""The TPU path at production sizes with no chip: it lowers to Mosaic, and keeps the hardware's rules."""

import itertools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import tpu_moe
from tpu_moe.shapes import LayerShape
from tpu_moe_kernels.simulator import check_hardware_rules, chip_mesh, lower_for_chip

CHIPS = ("v5p", "v6e", "v7x")
MODELS = {p.stem: LayerShape.from_file(p) for p in sorted((Path(__file__).parents[2] / "configs").iterdir())}
QWEN = MODELS["Qwen3.5-397B-A17B"]
FP8 = jnp.float8_e4m3fn
MATMULS = ["tensor_core_gmm_activation", "tensor_core_gmm"]
SORT = "tensor_core_sort_routes"
spec = jax.ShapeDtypeStruct


def layer_arguments(chip, shape, tokens, dtype=jnp.bfloat16, format=None, **quantize_options):
    """x, fused experts as `pack` leaves them on `chip`, and a routing, all abstract."""

    def experts(w1, w2):
        floats = tpu_moe.Experts.from_fused(w1, w2)
        return floats.pack() if format is None else floats.quantize(format, **quantize_options)

    count, hidden, inner = shape.num_experts, shape.hidden, shape.intermediate
    matrices = spec((count, hidden, 2 * inner), dtype), spec((count, inner, hidden), dtype)
    with jax.sharding.use_abstract_mesh(chip_mesh(chip)):
        packed = jax.eval_shape(experts, *matrices)
    routes = (tokens, shape.top_k)
    routing = tpu_moe.Routing(spec(routes, jnp.int32), spec(routes, jnp.float32))
    return spec((tokens, hidden), dtype), packed, routing


def layer(**options):
    return lambda *arguments: tpu_moe.fused_moe_gmm(*arguments, backend="tpu", **options)


def kernel_calls(function, *arguments, chip):
    """The line of each kernel in the lowered text, by its name."""
    text = lower_for_chip(function, *arguments, chip=chip).as_text()
    calls = [line for line in text.splitlines() if "@tpu_custom_call" in line]
    return {re.search(r'kernel_name = "(\w+)"', call)[1]: call for call in calls}


def aliased_operands(call):
    """The SSA names of the operands that a call overwrites."""
    operands = re.search(r"@tpu_custom_call\((.*?)\)", call)[1].split(", ")
    return [operands[int(index)] for index in re.findall(r"operand_index = (\d+)", call)]


def steps(chip, arguments, **options):
    with jax.sharding.use_abstract_mesh(chip_mesh(chip)):
        return {step.kernel: step.detail for step in tpu_moe.explain(*arguments, **options).steps}


@pytest.mark.parametrize(
    ("chip", "gather", "reduce"),
    [
        pytest.param(*case, marks=[pytest.mark.versions] if case[1] == case[2] else [pytest.mark.slow])
        for case in itertools.product(CHIPS, ("v1", "v2"), ("v1", "v2"))
    ],
)
def test_the_layer_lowers_with_the_chosen_kernels_and_leaves_xla_free(chip, gather, reduce):
    with tpu_moe.kernel_versions(gather=gather, gather_reduce=reduce):
        text = lower_for_chip(layer(), *layer_arguments(chip, QWEN, 8192), chip=chip).as_text()
    names = set(re.findall(r'kernel_name = "(\w+)"', text))
    assert names == {SORT, f"ragged_gather_{gather}", *MATMULS, f"ragged_gather_reduce_{reduce}"}
    assert "has_side_effect = true" not in text
    for function in text.split("func.func"):
        fresh = re.findall(r"(%\w+) = stablehlo.custom_call @AllocateBuffer", function)
        for call in re.findall(r".*@tpu_custom_call.*", function):
            assert set(aliased_operands(call)) <= set(fresh)
    # Nothing but a function's signature or a call has an array of the weights' rank and size.
    assert not re.search(r"= stablehlo\.(?!custom_call).*tensor<512x\d+x\d+xbf16>", text)


@pytest.mark.parametrize("chip", [pytest.param(c, marks=[pytest.mark.slow] * (c != "v7x")) for c in CHIPS])
@pytest.mark.parametrize(
    ("format", "options", "activation_dtype"),
    [
        pytest.param("fp8", {}, FP8, marks=pytest.mark.versions),
        pytest.param("mxfp4", {}, None, marks=pytest.mark.versions),
        pytest.param("int4", {"block_shape": (64, 1), "zero_point": True}, None, marks=pytest.mark.versions),
        ("fp8", {}, None),
        ("int8", {}, None),
        ("nvfp4", {}, None),
    ],
)
def test_each_format_lowers_at_a_width_that_no_tile_divides(chip, format, options, activation_dtype):
    arguments = layer_arguments(chip, MODELS["gpt-oss-20b"], 256, format=format, **options)
    assert set(MATMULS) <= set(kernel_calls(layer(activation_dtype=activation_dtype), *arguments, chip=chip))
    assert "weight_copy" not in steps(chip, arguments, activation_dtype=activation_dtype)


@pytest.mark.versions
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "swigluoai", "reglu"])
def test_activations_lower_inside_the_matmul(activation):
    x, _, routing = layer_arguments("v7x", LayerShape(256, 256, 4, 2), 8)
    experts = tpu_moe.Experts(*[spec((4, 256, 256), x.dtype)] * 3, activation=activation)
    assert MATMULS[0] in kernel_calls(layer(), x, experts, routing, chip="v7x")


@pytest.mark.versions
def test_an_expert_shard_lowers_inside_shard_map_with_check_vma():
    mesh = chip_mesh("v7x", {"expert": 8})

    def shard(x, experts, routing):
        offset = jax.lax.axis_index("expert") * experts.num_experts
        return jax.lax.psum(layer(expert_offset=offset)(x, experts, routing), "expert")

    sharded = jax.shard_map(shard, mesh=mesh, in_specs=(P(), P("expert"), P()), out_specs=P(), check_vma=True)
    assert set(MATMULS) < set(kernel_calls(sharded, *layer_arguments("v7x", QWEN, 8192), chip=mesh))


@pytest.mark.parametrize("chip", ["v4", "v5e"])
def test_a_chip_with_no_sparse_core_gathers_with_xla_and_says_so(chip):
    arguments = layer_arguments(chip, QWEN, 1024)
    assert set(kernel_calls(layer(), *arguments, chip=chip)) == {SORT, *MATMULS}
    details = steps(chip, arguments)
    assert "no SparseCore" in details["xla_gather"]
    assert "no SparseCore" in details["xla_gather_reduce"]


def test_float16_is_refused_by_name_and_goes_to_xla_otherwise():
    arguments = layer_arguments("v7x", QWEN, 16, jnp.float16)
    with pytest.raises(ValueError, match="float16"):
        lower_for_chip(layer(), *arguments, chip="v7x")
    assert not kernel_calls(tpu_moe.fused_moe_gmm, *arguments, chip="v7x")


def test_an_unaligned_half_of_a_fused_weight_is_copied_until_it_is_packed():
    x, packed, routing = layer_arguments("v7x", LayerShape(256, 96, 4, 2), 8)
    fused = tpu_moe.Experts.from_fused(spec((4, 256, 192), x.dtype), spec((4, 96, 256), x.dtype))
    assert "weight_copy" in steps("v7x", (x, fused, routing))
    assert "weight_copy" not in steps("v7x", (x, packed, routing))


@pytest.mark.versions
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(("tokens", "hidden"), [(1, 24), (8192, 16384)])
def test_the_operations_on_rows_lower_and_keep_the_rules(chip, tokens, hidden, set_versions):
    set_versions("v2", "v2")

    def operations(x, residual, weight, terms, rows, scales, out):
        return (
            tpu_moe.fused_add_rmsnorm(x, residual, weight, backend="tpu"),
            tpu_moe.moe_sum_reduce(terms, 2.5, backend="tpu"),
            tpu_moe.ep_moe_pre_reorder(x, rows, rows, scales, 0, 15, out=out, backend="tpu"),
        )

    x = spec((tokens, hidden), jnp.bfloat16)
    arguments = (
        *(x, x, spec((hidden,), jnp.float32), spec((tokens, 10, hidden), x.dtype)),
        *(spec((tokens, 10), jnp.int32), spec((16,), jnp.float32), spec((11 * tokens, hidden), FP8)),
    )
    calls = kernel_calls(operations, *arguments, chip=chip)
    assert {name: len(aliased_operands(call)) for name, call in calls.items() if "tensor_core" in name} == {
        "tensor_core_add_rmsnorm": 2,
        "tensor_core_sum_reduce": 0,
        "tensor_core_scale_rows": 1,
    }
    assert len(check_hardware_rules(operations, *arguments, chip=chip)) == len(calls) == 4


def check_layer(chip, shape, tokens, version, activation_dtype=None, **weights):
    arguments = layer_arguments(chip, shape, tokens, **weights)
    with tpu_moe.kernel_versions(gather=version, gather_reduce=version):
        kernels = check_hardware_rules(layer(activation_dtype=activation_dtype), *arguments, chip=chip)
    names = [f"ragged_gather_{version}", *MATMULS, f"ragged_gather_reduce_{version}"]
    assert [kernel.name for kernel in kernels][-4:] == names
    # The checker sees only buffers, and the values of a pass need room too.
    assert all(k.vmem_bytes <= 0.95 * k.vmem_budget for k in kernels if not k.on_sparse_core)


@pytest.mark.parametrize(
    ("model", "chip", "tokens", "version"),
    list(
        zip(
            list(MODELS)[::2],
            itertools.cycle(CHIPS),
            itertools.cycle((1, 65536, 300, 8192)),
            itertools.cycle(["v2"] * 4 + ["v1"]),
        )
    ),
)
@pytest.mark.slow
def test_a_sample_of_models_keeps_the_hardware_rules(model, chip, tokens, version):
    check_layer(chip, MODELS[model], tokens, version)


@pytest.mark.slow
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("model", MODELS)
def test_every_model_keeps_the_hardware_rules_at_every_size(model, chip):
    for tokens, version in (1, "v1"), (17, "v2"), (1024, "v2"), (65536, "v1"), (65536, "v2"):
        check_layer(chip, MODELS[model], tokens, version)
    most_decoded = 512 // MODELS[model].top_k
    kernels = check_hardware_rules(layer(), *layer_arguments(chip, MODELS[model], most_decoded), chip=chip)
    assert kernels and not any(kernel.on_sparse_core for kernel in kernels)
    check_layer(chip, MODELS[model], 8192, "v2", dtype=jnp.float32)
    check_layer(chip, MODELS[model], 8192, "v2", format="fp8", activation_dtype=FP8)
    check_layer(chip, MODELS[model], 8192, "v2", format="mxfp4")


@pytest.mark.parametrize("weights", [{"dtype": jnp.float32}, {"format": "int4"}])
def test_a_depth_too_great_for_vmem_is_split(weights):
    shape = LayerShape(hidden=256, intermediate=200_000, num_experts=2, top_k=1)
    check_layer("v7x", shape, 512, "v2", **weights)
    assert " x 200000 x " not in steps("v7x", layer_arguments("v7x", shape, 512, **weights))[MATMULS[1]]
