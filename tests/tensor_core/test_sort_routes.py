"""The TensorCore's sort of the routes, against XLA's."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec

from tpu_moe_kernels.simulator import check_hardware_rules, lower_for_chip, simulate, trace_for_chip
from tpu_moe_kernels.simulator.chips import ALL_CHIPS
from tpu_moe_kernels.tpu.tensor_core.chip import chip_info
from tpu_moe_kernels.tpu.tensor_core.sort_routes import NAME, sort_routes
from tpu_moe_kernels.xla import routing

on_v7x = functools.partial(sort_routes, chip=chip_info("TPU7x"))
by_xla = jax.jit(routing.sort_routes, static_argnums=1)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_same(actual, expected):
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), actual, expected)


def check(ids, num_experts, offset=None):
    with simulate("v7x"):
        routes = jax.jit(on_v7x, static_argnums=1)(ids, num_experts, offset)
    assert_same(routes, by_xla(ids, num_experts, offset))


@pytest.mark.parametrize(
    ("tokens", "top_k", "num_experts"),
    [(1, 1, 1), (37, 6, 8), (900, 10, 1100), slow(64, 2, 128), slow(70, 9, 40_000)],
)
def test_any_shape(tokens, top_k, num_experts):
    # A token may name an expert twice, or one that does not exist.
    check(np.random.default_rng(0).integers(-1, num_experts + 1, (tokens, top_k), np.int32), num_experts)


def test_a_shard_takes_only_its_own_experts():
    limits = np.iinfo(np.int32)
    ids = np.random.default_rng(0).choice(np.int32([limits.min, -1, 0, 7, 8, 11, 12, limits.max]), (50, 4))
    for offset in (8, -2, 100, limits.max - 1):
        check(ids, 4, np.int32(offset))


def test_one_expert_takes_every_route():
    check(np.full((1030, 4), 129, np.int32), 130)


@pytest.mark.parametrize(("routes", "num_experts", "sorts"), [(4096, 2**20 - 1, 1), (4097, 2**20, 2)])
def test_keys_that_fill_or_pass_32_bits(routes, num_experts, sorts):
    rng = np.random.default_rng(0)
    experts = np.int32([-1, 0, 1, 2**19, 2**19 + 1, num_experts - 1, *rng.integers(num_experts, size=50)])
    ids = rng.choice(experts, (routes, 1))
    order = jax.jit(lambda ids: on_v7x(ids, num_experts, None).route_of_row)
    assert str(order.trace(ids).jaxpr).count(" sort[") == sorts
    expected = np.argsort(np.where(ids < 0, num_experts, ids).ravel(), kind="stable")
    with simulate("v7x"):
        np.testing.assert_array_equal(order(ids), expected)


def test_one_sort_of_one_operand_and_neither_direction_waits_for_the_other():
    ids = jax.ShapeDtypeStruct((262_144, 10), jnp.int32)
    jaxpr = trace_for_chip(lambda ids: on_v7x(ids, 512, None), ids, chip="v7x").jaxpr.jaxpr

    def costly_steps_behind(variable):
        needed, steps = [variable], []
        for equation in reversed(jaxpr.eqns):
            if any(output is wanted for output in equation.outvars for wanted in needed):
                needed += equation.invars
                steps.append((equation.primitive.name, len(equation.invars)))
        return [step for step in steps if step[0] in ("pallas_call", "sort", "gather", "scatter")]

    group_sizes, route_of_row, row_of_route = map(costly_steps_behind, jaxpr.outvars)
    assert group_sizes == row_of_route == [("pallas_call", 1)]
    assert route_of_row == [("sort", 1)] and "is_stable=False" in str(jaxpr)


@pytest.mark.versions
def test_inside_shard_map_with_64_bit_types():
    ids, offsets = np.random.default_rng(0).integers(0, 8, (70, 2), np.int32), np.int32([0, 4])
    mesh, split = jax.make_mesh((2,), ("experts",), (AxisType.Auto,)), PartitionSpec("experts")

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(PartitionSpec(), split), out_specs=split)
    def on_each_shard(ids, offset):
        return jax.tree.map(lambda array: array[None], on_v7x(ids, 4, offset[0]))

    with jax.enable_x64(True), simulate("v7x"):
        routes = jax.device_get(on_each_shard(ids, offsets))
    assert_same(routes, jax.vmap(lambda offset: by_xla(ids, 4, offset))(offsets))


@pytest.mark.versions
@pytest.mark.parametrize("chip", ALL_CHIPS, ids=lambda chip: chip.name)
def test_the_largest_batch_lowers_and_keeps_the_rules(chip):
    ids = jax.ShapeDtypeStruct((262_144, 10), jnp.int32)

    def sort(ids):
        return sort_routes(ids, 4096, None, chip=chip.info)

    with jax.enable_x64(chip.name == "v6e"):
        assert [kernel.name for kernel in check_hardware_rules(sort, ids, chip=chip.name)] == [NAME]
        program = lower_for_chip(sort, ids, chip=chip.name).as_text()
    assert "tpu_custom_call" in program and "stablehlo.scatter" not in program
