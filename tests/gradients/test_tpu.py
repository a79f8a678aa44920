"""The backward pass for TPUs: at production sizes with no chip, and its matmuls with small tiles."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tpu_moe
from tests.inputs import normal
from tests.targets import assert_close
from tests.tpu.test_lowering import CHIPS, MODELS, kernel_calls, layer_arguments, spec
from tpu_moe_kernels.interface.operands import Epilogue
from tpu_moe_kernels.interface.weight import Transposed, Weight
from tpu_moe_kernels.simulator import check_hardware_rules, chip_mesh, simulate
from tpu_moe_kernels.tpu.tensor_core.chip import chip_info
from tpu_moe_kernels.tpu.tensor_core.gmm import gmm
from tpu_moe_kernels.tpu.tensor_core.gmm_plan import plan_gmm
from tpu_moe_kernels.tpu.tensor_core.tiles import Tiles
from tpu_moe_kernels.tpu.tensor_core.weight_gradient import plan_weight_gradient, weight_gradient

QWEN = MODELS["Qwen3-30B-A3B"]
FORWARD_ONLY = {"tensor_core_sort_routes", "tensor_core_gmm_activation"}
MATMULS = {"tensor_core_gmm", "tensor_core_weight_gradient"}


def layer_gradient(x, experts, routing, trained=(0, 1, 2), **options):
    def loss(x, experts, weights):
        y = tpu_moe.fused_moe_gmm(x, experts, tpu_moe.Routing(routing.ids, weights), backend="tpu", **options)
        return (y.astype(jnp.float32) ** 2).sum()

    return jax.grad(loss, trained)(x, experts, routing.weights)


def lowered_and_checked(function, *arguments, chip):
    checked = {kernel.name for kernel in check_hardware_rules(function, *arguments, chip=chip)}
    assert set(kernel_calls(function, *arguments, chip=chip)) == checked
    return checked


def separate_with_biases(shape, dtype=jnp.bfloat16):
    count, hidden, inner = shape.num_experts, shape.hidden, shape.intermediate
    up, bias = spec((count, hidden, inner), dtype), spec((count, inner), dtype)
    biases = {"gate_bias": bias, "up_bias": bias, "down_bias": spec((count, hidden), dtype)}
    return tpu_moe.Experts(up, up, spec((count, inner, hidden), dtype), **biases)


@pytest.mark.parametrize(
    ("chip", "version"),
    [
        pytest.param("v7x", "v2", marks=pytest.mark.versions),
        *(pytest.param(chip, "v2", marks=pytest.mark.slow) for chip in ("v5p", "v6e")),
        *(pytest.param(chip, "v1", marks=pytest.mark.slow) for chip in CHIPS),
    ],
)
def test_the_layer_lowers_and_keeps_the_rules(chip, version):
    with tpu_moe.kernel_versions(gather=version, gather_reduce=version):
        kernels = lowered_and_checked(layer_gradient, *layer_arguments(chip, QWEN, 8192), chip=chip)
    assert kernels == MATMULS | FORWARD_ONLY | {f"ragged_gather_{version}", f"ragged_gather_reduce_{version}"}


@pytest.mark.slow
@pytest.mark.parametrize("chip", [*CHIPS, "v5e"])
@pytest.mark.parametrize(
    ("model", "tokens", "dtype"),
    [
        ("gpt-oss-120b", 4096, "bfloat16"),
        ("Mixtral-8x7B", 8192, "bfloat16"),
        ("Mixtral-8x7B", 1024, "float32"),
        ("DeepSeek-V3", 3, "bfloat16"),
    ],
)
def test_other_models_with_biases(chip, model, tokens, dtype):
    x, _, routing = layer_arguments(chip, MODELS[model], tokens, dtype)
    experts = separate_with_biases(MODELS[model], dtype)
    assert lowered_and_checked(layer_gradient, x, experts, routing, chip=chip) >= MATMULS


@pytest.mark.slow
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
def test_frozen_quantised_experts(chip, format):
    arguments = layer_arguments(chip, QWEN, 8192, format=format)
    kernels = lowered_and_checked(lambda *a: layer_gradient(*a, trained=(0, 2)), *arguments, chip=chip)
    assert kernels & MATMULS == {"tensor_core_gmm"}


@pytest.mark.slow
@pytest.mark.parametrize("chip", CHIPS)
def test_on_a_mesh(chip):
    mesh = chip_mesh(chip, {"ep": 8})
    parallel = tpu_moe.Parallel(mesh, token_axis="ep", expert_axis="ep")
    arguments = layer_arguments(chip, QWEN, 32768)
    kernels = lowered_and_checked(lambda *a: layer_gradient(*a, parallel=parallel), *arguments, chip=mesh)
    assert kernels == MATMULS | FORWARD_ONLY | {"ragged_gather_v2", "ragged_gather_reduce_v2"}


@pytest.mark.slow
@pytest.mark.parametrize("chip", CHIPS)
def test_the_other_operations(chip):
    def loss(x, rhs, weights, indices, sizes):
        rows = tpu_moe.gmm(tpu_moe.ragged_gather(x, indices, 0, sizes.sum()), rhs, sizes)
        y = tpu_moe.ragged_gather_reduce(rows, indices, weights, indices > 0, 8)
        normed, _ = tpu_moe.fused_add_rmsnorm(y, tpu_moe.moe_sum_reduce(rows.reshape(-1, 8, 2048)), x[0])
        return normed.sum(dtype=jnp.float32)

    floats = spec((4096, 2048), "bfloat16"), spec((64, 2048, 2048), "bfloat16"), spec((32768,), "float32")
    integers = spec((32768,), "int32"), spec((64,), "int32")
    kernels = lowered_and_checked(jax.value_and_grad(loss, (0, 1, 2)), *floats, *integers, chip=chip)
    assert kernels >= MATMULS | {"ragged_gather_v2", "ragged_gather_reduce_v2"}


@pytest.mark.parametrize("width", [256, 200])
def test_the_weight_gradient_over_many_tiles(width):
    """Groups that are empty at the start, at a tile's edge and at the end, and one that spans three tiles."""
    rng, sizes, first_row = np.random.default_rng(0), [0, 1019, 0, 3, 2045, 0], 5
    lhs, rhs = (np.array(normal(rng, (3072, columns), "float32")) for columns in (136, 2 * width))
    lhs[:first_row] = rhs[:first_row] = np.nan
    dtypes = {"dtype": jnp.dtype("float32"), "out_dtype": jnp.dtype("float32")}
    plan = plan_weight_gradient(
        chip=chip_info("TPU v5p"), rows=3072, groups=6, widths=(136, width), packing=(1, 1), parts=2, **dtypes
    )
    with simulate("v5p"):
        parts = weight_gradient(
            lhs, rhs, np.int32(sizes), np.int32(first_row), plan=replace(plan, tile=(128, 128))
        )
    ends = first_row + np.cumsum(sizes)
    expected = [
        np.float64(lhs[end - n : end].T) @ rhs[end - n : end] for n, end in zip(sizes, ends, strict=True)
    ]
    assert_close(np.concatenate(parts, axis=2), expected, "float32")


@pytest.mark.parametrize("width", [1024, 600])
def test_the_transposed_matmul_with_its_depth_in_parts(width):
    rng, sizes = np.random.default_rng(1), [70, 0, 90]
    lhs, values = normal(rng, (160, 2 * width), "float32"), normal(rng, (4, 200, 2 * width), "float32")
    halves = (
        Weight(values=values, depth=200, width=width, first_column=c, first_expert=1) for c in (0, width)
    )
    weights, epilogue = (Transposed(tuple(halves)),), Epilogue(jnp.float32)
    plan = plan_gmm(3, weights, epilogue, rows=160, chip=chip_info("TPU7x"), lhs_dtype="float32")
    with simulate("v7x"):
        out = gmm(
            lhs, weights, np.int32(sizes), epilogue, plan=replace(plan, tiles=Tiles(128, 512, 128, (128,)))
        ).out
    assert_close(
        out, np.einsum("mb,mab->ma", np.float64(lhs), np.float64(values)[1:].repeat(sizes, 0)), "float32"
    )
