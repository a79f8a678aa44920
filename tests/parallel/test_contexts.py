"""Every operation, with no `parallel=`, wherever JAX code can be: run on CPUs, and lowered for each chip."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh, NamedSharding

import tpu_moe
from tests.gradients import dense
from tests.inputs import normal, random_layer
from tests.parallel.meshes import make_mesh
from tests.targets import HAS_HOPPER_KERNELS, Target, as_floats, assert_close
from tpu_moe import fused_moe_gmm, reference
from tpu_moe_kernels.simulator import chip_mesh
from tpu_moe_kernels.simulator.chips import targeting

AUTO, EXPLICIT, T = AxisType.Auto, AxisType.Explicit, 16
slow = pytest.mark.slow


def routed(x):
    return tpu_moe.route(x[:, :4], 2, valid=x[:, 4] < 1)


def indices(x, count):
    return (jnp.abs(x[:, 0]) * 100).astype(jnp.int32) % count


def reorder(x, experts):
    rows = np.arange(len(x))[::-1]
    return tpu_moe.ep_moe_pre_reorder(x, rows, indices(x, 4)[:, None], None, 1, 3)


# For each: a function of the tokens and the experts, and its kernels' names on a TPU and on Hopper.
OPERATIONS = {
    "layer": (lambda x, e: fused_moe_gmm(x, e, routed(x), shared=e), "ragged_gather_v2", "hopper_gmm"),
    "norm": (
        lambda x, e: tpu_moe.fused_add_rmsnorm(x, x, e.up[0, 0]),
        "core_add_rmsnorm",
        "hopper_add_rmsnorm",
    ),
    "gmm": (
        lambda x, e: tpu_moe.gmm(x, e.up, [2, 3, 0, 6, 4], group_offset=1),
        "tensor_core_gmm",
        "hopper_gmm",
    ),
    "route": (lambda x, e: routed(x), "tensor_core_route", "hopper_route"),
    "gather": (
        lambda x, e: tpu_moe.ragged_gather(e.up[0], indices(x, 128), 0, T),
        "ragged_gather_v2",
        "hopper_ragged_gather",
    ),
    "gather_reduce": (
        lambda x, e: tpu_moe.ragged_gather_reduce(e.up[0], indices(x, 128), x[:, 1], x[:, 2] > -1, 2),
        "ragged_gather_reduce_v2",
        "hopper_ragged_gather_reduce",
    ),
    "sum_reduce": (
        lambda x, e: tpu_moe.moe_sum_reduce(x.reshape(-1, 2, 64)),
        "core_sum_reduce",
        "hopper_ragged_gather_reduce",
    ),
    "pre_reorder": (reorder, "tensor_core_scale_rows", "hopper_scatter_scaled"),
    "remap": (
        lambda x, e: routed(x).remap([[1, 5], [0, -1], [3, 2], [-1, -1]]).with_shared(6, x[:, 5]),
        "tensor_core_route",
        "hopper_route",
    ),
    "counts": (
        lambda x, e: (routed(x).token_counts(4), tpu_moe.load_balancing_loss(x[:, :4], routed(x))),
        "tensor_core_route",
        "hopper_route",
    ),
}
NEED_ALL_TOKENS = {"pre_reorder", "counts"}

# The sizes of the axes "d", which splits the tokens, and "m"; their types; and how the mesh is known.
CONTEXTS = {
    "explicit": ((2, 2), (EXPLICIT, EXPLICIT), "in scope"),
    "auto arguments": ((4, 1), (AUTO, AUTO), "from the arguments"),
    "manual and auto": ((2, 2), (AUTO, AUTO), "m is manual"),
    "one device": ((1, 1), (EXPLICIT, EXPLICIT), "in scope"),
    "auto": ((2, 2), (AUTO, AUTO), "in scope"),
    "explicit arguments": ((2, 2), (EXPLICIT, EXPLICIT), "from the arguments"),
    "mixed": ((2, 2), (EXPLICIT, AUTO), "in scope"),
    "manual and explicit": ((2, 2), (EXPLICIT, EXPLICIT), "m is manual"),
}
GRID = pytest.mark.parametrize(
    ("name", "context"),
    [
        pytest.param(name, context, marks=[slow] * (i + j > 2 and (j > 0 or name not in ("remap", "counts"))))
        for i, name in enumerate(OPERATIONS)
        for j, context in enumerate(CONTEXTS)
    ],
)


def cpu_mesh(context):
    sizes, types, _ = CONTEXTS[context]
    return Mesh(np.reshape(jax.devices("cpu")[: np.prod(sizes)], sizes), ("d", "m"), axis_types=types)


def program(function, context, mesh):
    if CONTEXTS[context][2] != "m is manual":
        return function
    return jax.shard_map(function, mesh=mesh, axis_names={"m"}, in_specs=P(), out_specs=P())


def scope(context, mesh):
    if CONTEXTS[context][2] == "from the arguments":
        return contextlib.nullcontext()
    return jax.set_mesh(mesh) if isinstance(mesh, Mesh) else jax.sharding.use_abstract_mesh(mesh)


def shardings(mesh):
    return NamedSharding(mesh, P("d")), NamedSharding(mesh, P())


@functools.cache
def on_one_device(name, dtype):
    x, experts, _ = random_layer(0, dtype, T)
    return (x, experts), jax.jit(OPERATIONS[name][0])(x, experts)


def assert_same(actual, expected, dtype="float32"):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert_close(np.atleast_1d(a), np.atleast_1d(b), dtype)


@GRID
def test_it_runs_and_the_tokens_stay_split(name, context):
    (arguments, expected), mesh = on_one_device(name, "float32"), cpu_mesh(context)
    arguments = jax.device_put(arguments, shardings(mesh))
    with scope(context, mesh):
        compiled = jax.jit(program(OPERATIONS[name][0], context, mesh)).lower(*arguments).compile()
        actual = compiled(*arguments)
    assert_same(actual, expected)
    if name not in NEED_ALL_TOKENS and mesh.size > 1:
        assert "all-gather" not in compiled.as_text()
        assert not any(result.sharding.is_fully_replicated for result in jax.tree.leaves(actual))


@GRID
@pytest.mark.parametrize("platform", ["tpu", "cuda"] if HAS_HOPPER_KERNELS else ["tpu"])
def test_it_lowers_with_its_kernels(name, context, platform):
    h100 = AbstractDevice(device_kind="NVIDIA H100 80GB HBM3", num_cores=132, platform="gpu")
    sizes, types, _ = CONTEXTS[context]
    device = chip_mesh("v7x").abstract_device if platform == "tpu" else h100
    mesh = AbstractMesh(sizes, ("d", "m"), types, abstract_device=device)
    x, experts, _ = jax.eval_shape(lambda: random_layer(0, "bfloat16", T))
    arguments = [
        jax.tree.map(lambda a, sharding=sharding: a.update(sharding=sharding), tree)
        for tree, sharding in zip((x, experts), shardings(mesh), strict=True)
    ]
    function, *kernels = OPERATIONS[name]
    with scope(context, mesh), tpu_moe.kernel_versions(gather="v2", gather_reduce="v2"):
        traced = jax.jit(program(function, context, mesh)).trace(*arguments)
        assert kernels[platform == "cuda"] in traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(
    "context",
    [pytest.param(c, marks=[slow] + [pytest.mark.versions] * (i in (0, 2))) for i, c in enumerate(CONTEXTS)],
)
def test_gradients(context):
    def loss(x, experts):
        results = [OPERATIONS[name][0](x, experts) for name in ("layer", "norm", "gmm", "gather_reduce")]
        return sum((result**2).sum() for result in jax.tree.leaves(results))

    arguments, mesh = random_layer(0, "float32", T)[:2], cpu_mesh(context)
    expected = jax.jit(jax.grad(loss, (0, 1)))(*arguments)
    arguments = jax.device_put(arguments, shardings(mesh))
    with scope(context, mesh):
        actual = jax.jit(jax.grad(program(loss, context, mesh), (0, 1)))(*arguments)
    dense.assert_trees_close(actual, expected, "float32")


@pytest.mark.parametrize("version", ["v2", "one_hot"])
@pytest.mark.parametrize("context", ["one device", pytest.param("manual and auto", marks=slow)])
def test_under_the_simulator(context, version):
    x, experts, routing = random_layer(0, "bfloat16", T)
    mesh, target = cpu_mesh(context), Target("tpu", emulated=True, chip="v7x", version=version)
    with scope(context, mesh):
        y = target.run_inside(
            fused_moe_gmm, lambda: jax.jit(program(fused_moe_gmm, context, mesh))(x, experts, routing)
        )
    assert_close(y, reference.fused_moe_gmm(x, experts, routing), "bfloat16")


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("spec", [P("d", "m"), P(None, "d", "m")], ids=str)
def test_eager_calls_leave_batch_sequence_and_features_split_as_they_came(spec, explicit):
    x, experts, routing = random_layer(0, "float32", T)
    expected, sharding = (
        reference.fused_moe_gmm(x, experts, routing),
        NamedSharding(make_mesh({"d": 2, "m": 2}, explicit), spec),
    )
    x = jax.device_put(x.reshape(4, 4, 128), sharding)
    y = fused_moe_gmm(x, experts, routing)
    assert_close(np.reshape(as_floats(y), (T, 128)), expected, "float32")
    assert y.sharding.is_equivalent_to(sharding if explicit else sharding.update(spec=P(*spec[:2])), 3)


def test_a_gather_of_some_rows_on_each_device():
    table, rows = normal(np.random.default_rng(0), (8, 128), "float32"), np.arange(T)[::-1] % 8
    split = jax.device_put(rows, NamedSharding(make_mesh({"d": 4}), P("d")))
    gradient = jax.grad(lambda table: tpu_moe.ragged_gather(table, split, 3, 9).sum())(table)
    np.testing.assert_array_equal(np.asarray(gradient)[:, 0], np.bincount(rows[3:9], minlength=8))


@pytest.mark.versions
def test_a_mesh_that_only_jit_names():
    def on(mesh):
        by_token, whole = shardings(mesh)
        return jax.jit(lambda *a: fused_moe_gmm(*a), in_shardings=(by_token, whole, by_token))

    arguments = jax.tree.map(np.asarray, random_layer(0, "bfloat16", T))
    with tpu_moe.simulate("v7x") as simulation, tpu_moe.kernel_versions(gather="v2"):
        y = jax.block_until_ready(on(make_mesh({"d": 4}))(*arguments))
    assert_close(y, reference.fused_moe_gmm(*arguments), "bfloat16")
    assert simulation.kernels
    with targeting("v7x"):
        lowered = on(chip_mesh("v7x", {"d": 4})).trace(*arguments).lower(lowering_platforms=("tpu",))
    assert "tensor_core_gmm" in lowered.as_text()


@pytest.mark.parametrize("jitted", [False, True])
@pytest.mark.parametrize("spec", [P(None, "d"), pytest.param(P("d", None, "m"), marks=slow)], ids=str)
def test_weights_that_explicit_axes_split_can_be_converted(spec, jitted):
    def convert(experts):
        packed = experts.append(experts).quantize("int4", (32, 1), zero_point=True).pack("hopper")
        return packed.unpack().dequantize()

    experts, mesh = random_layer(0, "float32")[1], make_mesh({"d": 2, "m": 2}, explicit=True)
    expected = convert(experts)
    with jax.set_mesh(mesh):
        split = jax.device_put(experts, spec)
        actual = (jax.jit(convert) if jitted else convert)(split)
        assert jax.typeof(split.quantize("fp8").up.values).sharding.spec[:2] == spec[:2]
    jax.tree.map(np.testing.assert_array_equal, actual, expected)
