"""Which kernels run: the choice of back end and of versions, `explain`, and what XLA's path costs."""

import contextlib
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, NamedSharding, PartitionSpec

from tests.inputs import random_layer
from tests.targets import HAS_HOPPER_KERNELS, assert_close, step_names
from tpu_moe import (
    Experts,
    Routing,
    backends,
    explain,
    fused_add_rmsnorm,
    fused_moe_gmm,
    kernel_versions,
    ragged_gather,
    reference,
    simulate,
)
from tpu_moe.backends import VERSION_VARIABLES
from tpu_moe.operation import tracing
from tpu_moe.shapes import LayerShape
from tpu_moe_kernels.interface.backend import Problem
from tpu_moe_kernels.simulator import chip_mesh
from tpu_moe_kernels.xla import XlaBackend

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def on_the_cpu_with_no_versions_set(monkeypatch):
    for variable in VERSION_VARIABLES.values():
        monkeypatch.delenv(variable, raising=False)
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def abstract_layer(dtype, tokens=16, shape=LayerShape(256, 128, 4, 2), sharding=None):  # noqa: B008
    def spec(*dimensions, dtype=dtype):
        return jax.ShapeDtypeStruct(dimensions, dtype, sharding=sharding)

    up = spec(shape.num_experts, shape.hidden, shape.intermediate)
    experts = Experts(up, up, spec(shape.num_experts, shape.intermediate, shape.hidden))
    routing = Routing(spec(tokens, shape.top_k, dtype="int32"), spec(tokens, shape.top_k, dtype="float32"))
    return spec(tokens, shape.hidden), experts, routing


def on_device(kind, platform):
    device = AbstractDevice(device_kind=kind, num_cores=None, platform=platform)
    return jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device))


def versions_in(names):
    return [
        next(name[-2:] for name in names if name[:-3] == f"ragged_{kernel}") for kernel in VERSION_VARIABLES
    ]


def chosen_versions():
    with simulate("v7x"):
        return versions_in([step.kernel for step in explain(*abstract_layer("bfloat16", 1024)).steps])


@pytest.mark.parametrize(
    ("gather", "reduce", "expected"),
    [("", " ", ["v2", "v2"]), ("v1", "", ["v1", "v2"]), ("V2", " V1\n", ["v2", "v1"])],
)
def test_each_variable_picks_its_own_kernel(monkeypatch, gather, reduce, expected):
    monkeypatch.setenv("RAGGED_GATHER_VERSION", gather)
    monkeypatch.setenv("RAGGED_GATHER_REDUCE_VERSION", reduce)
    assert chosen_versions() == expected


def test_the_keyword_beats_the_context_which_beats_the_variable(monkeypatch):
    for variable in VERSION_VARIABLES.values():
        monkeypatch.setenv(variable, "v1")
    with kernel_versions(gather="v2"):
        assert chosen_versions() == ["v2", "v1"]
        with kernel_versions(gather_reduce="v2"):
            assert chosen_versions() == ["v2", "v2"]
        with simulate("v6e") as run:
            ragged_gather(jnp.ones((8, 128)), np.arange(8), 0, 8, version=" V1")
    assert [kernel.name for kernel in run.kernels] == ["ragged_gather_v1"]
    assert chosen_versions() == ["v1", "v1"]


@pytest.mark.parametrize("variable", VERSION_VARIABLES.values())
def test_a_bad_variable_is_named(monkeypatch, variable):
    monkeypatch.setenv(variable, "v3")
    with pytest.raises(ValueError, match=f"{variable} is 'v3'; use 'v1' or 'v2'"):
        fused_moe_gmm(*random_layer(0, "float32"))


@pytest.mark.versions
def test_contexts_reach_a_function_that_is_already_jitted(monkeypatch):
    gather = jax.jit(lambda x: ragged_gather(x, np.arange(600) % 8, 0, 8))

    def kernels(context):
        with simulate("v7x") as run, context:
            gather(jnp.ones((8, 128)))
        return [kernel.name for kernel in run.kernels]

    gather(jnp.ones((8, 128)))
    assert kernels(contextlib.nullcontext()) == ["ragged_gather_v2"]
    assert kernels(kernel_versions(gather="v1")) == ["ragged_gather_v1"]
    assert kernels(contextlib.nullcontext()) == ["ragged_gather_v2"]


def test_a_changed_variable_reaches_the_next_eager_call(monkeypatch):
    with simulate("v7x") as run:
        for version in ("v2", "v1"):
            monkeypatch.setenv("RAGGED_GATHER_VERSION", version)
            jax.block_until_ready(ragged_gather(jnp.ones((8, 128)), np.arange(8), 0, 8))
    assert [kernel.name for kernel in run.kernels] == ["ragged_gather_v2", "ragged_gather_v1"]


def test_explain_names_the_kernels_of_the_program(target):
    arguments = abstract_layer(target.dtype)
    with (
        target.active(),
        jax.default_device(jax.devices()[0]) if target.hardware else contextlib.nullcontext(),
    ):
        explained = explain(*arguments, backend=target.backend)
        program = jax.make_jaxpr(lambda *a: fused_moe_gmm(*a, backend=target.backend))(*arguments)
        assert explain(*arguments, backend=target.backend) == explained
    assert explained.backend == target.backend
    assert {step.kernel for step in explained.steps} == step_names(program.jaxpr)
    assert all(step.kernel in explained for step in explained.steps)


@pytest.mark.versions
@pytest.mark.parametrize(
    ("kind", "platform", "dtype", "backend", "reason"),
    [
        ("TPU7x", "tpu", "bfloat16", "tpu", "TPU7x"),
        ("TPU7x", "tpu", "float16", "xla", "float16"),
        ("NVIDIA H100 80GB HBM3", "gpu", "float32", "xla", "H100"),
        ("NVIDIA A100-SXM4-80GB", "gpu", "bfloat16", "xla", "A100"),
        ("cpu", "cpu", "bfloat16", "xla", "cpu"),
    ],
)
def test_the_device_and_the_dtype_pick_the_back_end(kind, platform, dtype, backend, reason):
    with on_device(kind, platform):
        explained = explain(*abstract_layer(dtype))
        assert explained.backend == backend and reason in explained.reason
        for refused in {"tpu", "hopper"} - {backend}:
            with pytest.raises(ValueError, match=f"backend is '{refused}', but .*backend=None"):
                explain(*abstract_layer(dtype), backend=refused)


H100, V7X = ("NVIDIA H100 80GB HBM3", "gpu"), ("TPU7x", "tpu")
needs_hopper_kernels = pytest.mark.skipif(not HAS_HOPPER_KERNELS, reason="needs JAX 0.11.2")


@pytest.mark.parametrize(
    ("device", "backend", "shape", "cause"),
    [
        pytest.param(H100, "hopper", LayerShape(8, 8, 5000, 2), "5000 experts", marks=needs_hopper_kernels),
        (V7X, "tpu", LayerShape(128, 128, 1024, 600), "600 routes a token"),
    ],
)
def test_a_problem_past_the_kernels_limits_goes_to_xla(device, backend, shape, cause):
    arguments = abstract_layer("bfloat16", shape=shape)
    with on_device(*device):
        explained = explain(*arguments)
        assert explained.backend == "xla" and cause in explained.reason
        with pytest.raises(ValueError, match=cause):
            explain(*arguments, backend=backend)


@pytest.mark.parametrize("device", [H100, V7X])
def test_and_so_does_a_norm_too_wide_for_them(device):
    x = jax.ShapeDtypeStruct((8, 2**22), "bfloat16")
    with on_device(*device):
        program = jax.make_jaxpr(lambda x: fused_add_rmsnorm(x, x, x[0]))(x)
    assert step_names(program.jaxpr) == {"xla_add_rmsnorm"}


def test_a_tpu_leaves_to_xla_only_an_activation_that_it_cannot_lower():
    arguments = random_layer(0, "bfloat16", activation=lambda gate, up: jax.lax.erfc(gate) * up)
    with simulate("v7x"):
        explained, y = explain(*arguments), fused_moe_gmm(*arguments)
    assert explained.backend == "tpu" and "xla_activation" in explained
    assert_close(y, reference.fused_moe_gmm(*arguments), "bfloat16")


@needs_hopper_kernels
def test_kernels_compile_for_the_arguments_gpu_where_the_default_device_is_another():
    chip = AbstractDevice(device_kind=H100[0], num_cores=114, platform="gpu")
    sharding = NamedSharding(AbstractMesh((), (), abstract_device=chip), PartitionSpec())
    arguments = abstract_layer("bfloat16", sharding=sharding)
    with tracing(backends.choose(None, Problem(("gmm",), jnp.bfloat16), arguments)):
        assert jax.sharding.get_abstract_mesh().abstract_device == chip


def test_xlas_program_is_as_long_for_any_number_of_tokens():
    def program(tokens):
        x, experts, routing = abstract_layer("float32", tokens, LayerShape(256, 128, 32, 4))
        gradient = jax.grad(lambda x, experts, routing: fused_moe_gmm(x, experts, routing).sum(), (0, 1))
        return jax.jit(gradient).lower(x, experts, routing).as_text()

    assert program(262144).count("\n") == program(4096).count("\n")


def test_the_simulated_chip_comes_before_the_mesh_and_the_mesh_before_the_default():
    arguments = abstract_layer(
        "bfloat16", sharding=NamedSharding(chip_mesh("v6e", {"one": 1}), PartitionSpec())
    )
    assert "v6e" in explain(*arguments).reason
    lowered = jax.jit(fused_moe_gmm).trace(*arguments).lower(lowering_platforms=("tpu",))
    assert "tensor_core_gmm" in lowered.as_text()
    with simulate("v5p"):
        assert "v5p" in explain(*abstract_layer("bfloat16")).reason
        assert explain(*abstract_layer("bfloat16"), backend="xla").backend == "xla"


def test_identical_layers_are_traced_once(monkeypatch):
    calls, sort_routes = [], XlaBackend.sort_routes
    monkeypatch.setattr(XlaBackend, "sort_routes", lambda *a: calls.append(a) or sort_routes(*a))

    def model(x, experts, routing):
        for _ in range(3):
            x = fused_moe_gmm(x, experts, routing)
        return x

    jax.eval_shape(model, *abstract_layer("float32", tokens=1234))
    assert len(calls) == 1


@pytest.mark.versions
@pytest.mark.parametrize("format", ["bfloat16", "fp8", "int4", "mxfp4"])
def test_xla_holds_one_experts_weights_at_a_time_even_in_a_scan(format):
    x, experts, routing = abstract_layer(
        "bfloat16", 1, LayerShape.from_file(ROOT / "configs/Granite-3.1-1B-A400M.json")
    )
    stack = jax.tree.map(lambda a: a.update(shape=(4, *a.shape)), experts)
    stack = stack if format == "bfloat16" else jax.eval_shape(lambda e: e.quantize(format), stack)

    def model(x, stack, routing):
        return jax.lax.fori_loop(0, 4, lambda i, x: fused_moe_gmm(x, stack.layer(i), routing), x)

    workspace = jax.jit(model).lower(x, stack, routing).compile().memory_analysis().temp_size_in_bytes
    assert workspace < 3 * 1024 * 512 * 4 + 2**20


def test_xla_visits_only_the_chosen_experts():
    visits = []

    def counting(gate, up):
        jax.debug.callback(lambda: visits.append(gate.shape))
        return gate * up

    jax.block_until_ready(
        fused_moe_gmm(*random_layer(0, "float32", 1, num_experts=32, top_k=8, activation=counting))
    )
    jax.effects_barrier()
    assert visits == [(1, 128)] * 8


def test_importing_the_package_does_not_load_pallas():
    check = "import sys, tpu_moe; assert not any('experimental.pallas' in name for name in sys.modules)"
    subprocess.run(
        [sys.executable, "-c", f"import sys; sys.path[:0] = ['.', 'kernels']; {check}"], cwd=ROOT, check=True
    )
