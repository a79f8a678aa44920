"""Each kernel lowers under each lowering that this JAX has, fits its chip, and refuses what it cannot do."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

from tpu_moe_kernels.simulator import (
    check_hardware_rules,
    chip_mesh,
    lower_for_chip,
    simulate,
    trace_for_chip,
)
from tpu_moe_kernels.tpu import sparse_core as sc

BF16, F32 = jnp.bfloat16, jnp.float32
NAMES = ["ragged_gather_v1", "ragged_gather_v2", "ragged_gather_v2"]
NAMES += ["ragged_gather_reduce_v1", "ragged_gather_reduce_v2"]


def every_kernel(x, rows, weights):
    return [
        *(sc.gather(x, rows.ravel(), 0, rows.size, version=version) for version in ("v1", "v2")),
        sc.gather_packed(x, rows),
        *(sc.gather_reduce(x, rows, weights, x.dtype, version=version) for version in ("v1", "v2")),
    ]


def shapes(tokens, hidden, top_k, dtype=BF16):
    routes = (jax.ShapeDtypeStruct((tokens, top_k), kind) for kind in (jnp.int32, F32))
    return jax.ShapeDtypeStruct((tokens, hidden), dtype), *routes


@pytest.mark.versions
@pytest.mark.filterwarnings("error::DeprecationWarning")
@pytest.mark.parametrize("lowering", sc.LOWERINGS)
@pytest.mark.parametrize(("chip", "axis_type"), [("v6e", AxisType.Auto), ("v7x", AxisType.Explicit)])
def test_kernels_lower_by_name_with_no_aliased_input_or_side_effect(lowering, chip, axis_type):
    mesh = chip_mesh(chip, {"expert": 8}, axis_type=axis_type)
    specs = jax.P(), jax.P("expert"), jax.P("expert")  # x is the same on every shard, and the routes are not
    arguments = [
        jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=NamedSharding(mesh, spec))
        for each, spec in zip(
            [shapes(8192, 4096, 10)[0], *shapes(8 * 8192, 4096, 10)[1:]], specs, strict=True
        )
    ]
    sharded = jax.shard_map(every_kernel, mesh=mesh, in_specs=specs, out_specs=jax.P("expert"))
    with sc.use_lowering(lowering):
        text = lower_for_chip(sharded, *arguments, chip=mesh).as_text()

    calls = [line for line in text.splitlines() if "@tpu_custom_call" in line]
    assert [re.search(r'kernel_name = "(\w+)"', call)[1] for call in calls] == NAMES
    allocations = set(re.findall(r"(%\w+) = stablehlo.custom_call @AllocateBuffer", text))
    for call in calls:
        assert "sparse_core_config" in call and "has_side_effect = true" not in call
        assert "cost_estimate" in call
        operands = re.search(r"@tpu_custom_call\((.*?)\)", call)[1].split(", ")
        aliased = [operands[int(index)] for index in re.findall(r"operand_index = (\d+)", call)]
        assert aliased == (operands[-1:] if lowering == "core_map" else [])
    assert bool(allocations) == (lowering == "core_map")


@pytest.mark.versions
def test_core_map_is_the_default_exactly_where_it_is_not_deprecated():
    def primitives():
        return set(re.findall(r"core_map\[|mpmd_map\[", str(trace_for_chip(gather, x, chip="v7x").jaxpr)))

    def gather(x):
        return sc.gather(x, jnp.arange(16), 0, 16, version="v1")

    x = jnp.zeros((16, 128))
    deprecated = "core_map" in getattr(jax.experimental.pallas, "_deprecations", {})
    assert primitives() == {"mpmd_map[" if deprecated else "core_map["}
    with sc.use_lowering("kernel"):
        assert primitives() == {"mpmd_map["}


@pytest.mark.versions
@pytest.mark.parametrize("lowering", sc.LOWERINGS)
def test_kernels_run_inside_shard_map(lowering):
    mesh = jax.make_mesh((2,), ("expert",), devices=jax.devices("cpu")[:2])
    x = np.arange(4 * 128, dtype=np.float32).reshape(4, 128)
    rows = np.array([[2], [0], [3], [1], [1], [2], [0], [3]], np.int32)
    specs = jax.P(), jax.P("expert"), jax.P("expert")
    arguments = jax.device_put((x, rows, np.ones((8, 1), F32)), tuple(NamedSharding(mesh, s) for s in specs))
    with simulate("v7x") as run, sc.use_lowering(lowering):
        sharded = jax.shard_map(every_kernel, mesh=mesh, in_specs=specs, out_specs=jax.P("expert"))
        outs = jax.device_get(jax.jit(sharded)(*arguments))
    assert sorted(kernel.name for kernel in run.kernels) == sorted(2 * NAMES)
    by_token = outs.pop(2).reshape(2, 8, 128)
    for shard in range(2):
        np.testing.assert_array_equal(by_token[shard, rows.reshape(2, 4)[shard]], x)
    for out in outs:
        np.testing.assert_array_equal(out, x[rows[:, 0]])


@pytest.mark.parametrize(
    ("chip", "tokens", "hidden", "top_k", "dtype"),
    [
        ("v5p", 65_536, 7168, 8, BF16),
        ("v6e", 65_536, 2880, sc.MAX_TOP_K, F32),
        ("v7x", 8192, 16_384, sc.MAX_TOP_K, BF16),
        ("v7x", 1, 23 * 128, 1, F32),
    ],
)
def test_kernels_keep_the_hardware_rules_at_the_extremes(chip, tokens, hidden, top_k, dtype):
    checked = check_hardware_rules(every_kernel, *shapes(tokens, hidden, top_k, dtype), chip=chip)
    assert [kernel.name for kernel in checked] == NAMES
    assert max(kernel.vmem_bytes / kernel.vmem_budget for kernel in checked) < 0.9


def test_tiles_are_described():
    x, rows, _ = shapes(8192, 4096, 10)
    with simulate("v7x"):
        assert sc.describe_gather(x, "v2", 81920) == "blocks of 16 rows x 512 columns on 32 subcores"
        assert "by token" in sc.describe_gather_packed(x, 10)
        assert "16 tokens x 1024 columns" in sc.describe_gather_reduce(x, rows.shape, BF16, "v2")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, rows, w: sc.gather(x, rows[0], 0, 1, version="v3"), "version is 'v3'"),
        (lambda x, rows, w: sc.gather(x > 0, rows[0], 0, 1, version="v1"), "dtype bool"),
        (lambda x, rows, w: sc.gather_packed(x.astype(jnp.int4), rows), "dtype int4"),
        (lambda x, rows, w: sc.gather_packed(x, jnp.tile(rows, 300)), "600 routes a token"),
        (
            lambda x, rows, w: sc.gather_reduce(x.astype("float16"), rows, w, F32, version="v2"),
            "dtype float16",
        ),
        (lambda x, rows, w: sc.gather_reduce(x, rows, w, "float16", version="v2"), "out_dtype is float16"),
        (lambda x, rows, w: sc.gather_reduce_packed(x, rows, w, 128, F32, version="v2"), r"int32\[M, 128\]"),
        (lambda x, rows, w: sc.use_lowering("mpmd"), "no lowering 'mpmd'"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        trace_for_chip(call, *shapes(8, 128, 2), chip="v7x")


def test_a_chip_with_no_sparse_core_is_named():
    with pytest.raises(ValueError, match="v5e has no SparseCore"):
        trace_for_chip(every_kernel, *shapes(8, 128, 2), chip="v5e")


def test_kernels_lower_with_64_bit_types_enabled():
    with jax.enable_x64(True):
        text = lower_for_chip(every_kernel, *shapes(64, 256, 3), chip="v7x").as_text()
    assert re.findall(r'kernel_name = "(\w+)"', text) == NAMES
