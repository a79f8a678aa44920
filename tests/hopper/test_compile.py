"""Compiles the kernels for an H100, with no GPU, and reads what ptxas says of them."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct
from jax.experimental import topologies

import tpu_moe
from tests.targets import step_names
from tpu_moe.benchmarking import Workload
from tpu_moe.shapes import LayerShape

CONFIGS = Path(__file__).parents[2] / "configs"
KIND = "NVIDIA H100 80GB HBM3"
TARGET = f"""
platform_name: "CUDA" device_description_str: "{KIND}" runtime_version {{ major: 13 }}
dnn_version_info {{ major: 9 minor: 10 }}
gpu_device_info {{
  cuda_compute_capability {{ major: 9 }} driver_version: "13.0.0" core_count: 132 fpus_per_core: 128
  clock_rate_ghz: 1.98 device_memory_size: 85000000000 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
}}
"""
FP8 = {"format": "fp8", "activation_dtype": jnp.float8_e4m3fn}
LAYER_KERNELS = {"hopper_route", "hopper_sort_routes", "hopper_gmm", "hopper_ragged_gather_reduce"}


@pytest.fixture(autouse=True)
def on_an_h100():
    device = jax.sharding.AbstractDevice(device_kind=KIND, num_cores=132, platform="gpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        yield


@pytest.fixture
def compile_kernels(monkeypatch, capfd):
    """Returns the names of the kernels, and the compiled program."""
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    jax.devices()  # loads the CUDA plugin
    [device] = topologies.get_topology_desc(platform="cuda", target_config=TARGET, topology="1x1x1").devices
    sharding = jax.sharding.SingleDeviceSharding(device)

    def compile_(function, *arguments, **options):
        placed = jax.tree.map(lambda a: ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), arguments)
        program = jax.jit(function, **options).lower(*placed).compile()
        log = "".join(capfd.readouterr())
        # Either makes a kernel several times slower, and both at once have given wrong results.
        assert "are serialized" not in log
        assert max(map(int, re.findall(r"(\d+) bytes spill stores", log))) <= 128
        return set(re.findall(r"entry function '(\w+)_mosaic_gpu_kernel'", log)), program

    return compile_


def layer_arguments(workload, tokens):
    shape = workload.shape
    x, logits = ShapeDtypeStruct((tokens, shape.hidden), workload.dtype), spec(tokens, shape.num_experts)
    return x, jax.eval_shape(workload.random_experts), logits


def spec(*shape, dtype=jnp.bfloat16):
    return ShapeDtypeStruct(shape, dtype)


def workload_of(model, **options):
    return Workload(LayerShape.from_file(CONFIGS / f"{model}.json"), **options)


@pytest.mark.hopper_compile
@pytest.mark.parametrize(
    ("model", "tokens", "options"),
    [
        ("Qwen3-30B-A3B", 1, {}),
        ("Qwen3.5-397B-A17B", 8192, {}),
        ("Granite-3.1-1B-A400M", 3000, {"dtype": jnp.float16}),
        ("DeepSeek-V3", 16, FP8 | {"router": {"score": "sigmoid", "groups": (8, 4)}}),
        ("Mixtral-8x7B", 8192, FP8),
        ("Qwen3.5-397B-A17B", 1, {"format": "int4"}),
        ("Mixtral-8x7B", 8192, {"format": "int4"}),
        ("gpt-oss-120b", 8192, {"format": "mxfp4"}),
        ("GLM-4.5-Air", 128, {"format": "nvfp4"}),
        ("Qwen3-30B-A3B", 8192, {"format": "nvfp4"}),
        ("OLMoE-1B-7B", 8192, {"format": "int8"}),
        ("Qwen3-30B-A3B", 8192, {"format": "fp8"}),
    ],
)
def test_the_layer_compiles_with_no_copy_of_its_weights(compile_kernels, model, tokens, options):
    workload = workload_of(model, **options)
    kernels, program = compile_kernels(workload.layer, *layer_arguments(workload, tokens))
    runs = dict.fromkeys(LAYER_KERNELS, True) | {
        "hopper_sort_routes": tokens > 1,
        "hopper_quantize_rows": workload.activation_dtype is not None,
        "hopper_narrow_rows": workload.dtype == jnp.float16,
    }
    assert kernels == {name for name in runs if runs[name]}
    shape = workload.shape
    row_bytes = (shape.hidden + shape.intermediate) * (8 if workload.dtype == jnp.float16 else 2)
    assert program.memory_analysis().temp_size_in_bytes < 1.1 * tokens * shape.top_k * row_bytes + 2**16


@pytest.mark.hopper_compile
@pytest.mark.parametrize(
    ("shape", "tokens"), [(LayerShape(2048, 1024, 64, 8), 512), (LayerShape(200, 100, 5, 3), 7)]
)
def test_the_backward_pass_compiles(compile_kernels, shape, tokens):
    workload = Workload(shape)

    def loss(*arguments):
        return workload.layer(*arguments).astype(jnp.float32).sum()

    kernels, _ = compile_kernels(jax.grad(loss, (0, 1, 2)), *layer_arguments(workload, tokens))
    assert kernels == LAYER_KERNELS | {"hopper_weight_gradient"}


def uses_every_primitive(gate, up):
    smooth = jnp.tanh(gate) / jnp.sqrt(1 + jnp.square(up)) - jnp.log(jnp.abs(-gate) ** 3 + jnp.exp(up))
    chosen = jnp.where((gate < 0) != (up >= 1), jax.nn.relu(up), jax.lax.rsqrt(jnp.clip(gate, 1, 2)))
    return smooth + chosen * (gate > up) + jax.nn.silu(up) * jax.lax.erf(gate) + jnp.where(up <= 0, 1.0, 0)


@pytest.mark.hopper_compile
@pytest.mark.parametrize(
    ("activation", "is_fused"),
    [(name, True) for name in ("gelu", "gelu_tanh", "swigluoai", uses_every_primitive)]
    + [(jax.nn.leaky_relu, True), (jax.nn.softplus, False)],
)
def test_any_activation_compiles(compile_kernels, activation, is_fused):
    experts = tpu_moe.Experts(*[spec(4, 128, 128)] * 3, activation=activation)
    arguments = spec(3, 128), experts, tpu_moe.Routing(spec(3, 2, dtype=jnp.int32), spec(3, 2))
    assert ("xla_activation" not in tpu_moe.explain(*arguments)) == is_fused
    assert "hopper_gmm" in compile_kernels(tpu_moe.fused_moe_gmm, *arguments)[0]


@pytest.mark.hopper_compile
def test_the_operations_compile(compile_kernels):
    def operations(x, rows, scales):
        return (
            tpu_moe.ragged_gather(x, rows.ravel(), 3, 500),
            tpu_moe.ragged_gather_reduce(x, rows.ravel(), jnp.ones(rows.size), rows.ravel() > 0, 4),
            tpu_moe.moe_sum_reduce(x.reshape(-1, 8, x.shape[1])),
            tpu_moe.ep_moe_pre_reorder(x, rows, rows, scales, 0, 15, out_dtype=jnp.float8_e4m3fn),
        )

    kernels, _ = compile_kernels(operations, spec(1024, 2880), spec(1024, 4, dtype=jnp.int32), spec(16))
    assert kernels == {"hopper_ragged_gather", "hopper_ragged_gather_reduce", "hopper_scatter_scaled"}


@pytest.mark.hopper_compile
def test_the_norm_updates_donated_inputs_in_place(compile_kernels):
    x = spec(64, 16384)
    kernels, program = compile_kernels(tpu_moe.fused_add_rmsnorm, x, x, spec(16384), donate_argnums=(0, 1))
    assert kernels == {"hopper_add_rmsnorm"}
    assert " copy(" not in program.as_text()


@pytest.mark.versions
def test_sixty_identical_layers_lower_no_more_kernels_than_two():
    workload = Workload(LayerShape(256, 192, 12, 3))

    def kernels_in(layers):
        def model(x, experts, logits):
            for layer in range(layers):
                x = workload.layer(x, experts, logits * layer)
            return x

        lowered = jax.jit(model).trace(*layer_arguments(workload, 5)).lower(lowering_platforms=("cuda",))
        return lowered.as_text().count("custom_call @mosaic_gpu")

    assert len(LAYER_KERNELS) < kernels_in(60) == kernels_in(2)


@pytest.mark.parametrize("options", [{}, FP8, {"format": "mxfp4"}], ids=["bf16", "fp8", "mxfp4"])
@pytest.mark.parametrize("model", ["Qwen3.5-397B-A17B", "gpt-oss-20b", "GLM-4.5-Air"])
def test_packed_weights_are_never_copied(model, options):
    workload = workload_of(model, **options)
    x, experts, _ = layer_arguments(workload, 7)
    routing = tpu_moe.Routing(*(spec(7, workload.shape.top_k, dtype=t) for t in (jnp.int32, jnp.float32)))
    steps = tpu_moe.explain(x, experts, routing, activation_dtype=workload.activation_dtype).steps
    assert {step.kernel for step in steps} - {"hopper_quantize_rows"} == LAYER_KERNELS - {"hopper_route"}


def test_too_many_experts_go_to_xla_unless_hopper_is_named():
    program = jax.make_jaxpr(lambda logits: tpu_moe.route(logits, 2))(spec(4, 5000))
    assert step_names(program.jaxpr) == {"xla_route"}
    with pytest.raises(ValueError, match=r"5000 experts.*at most 4096; pass backend=None or 'xla'"):
        jax.eval_shape(lambda logits: tpu_moe.route(logits, 2, backend="hopper"), spec(4, 5000))


@pytest.mark.hopper_compile
def test_instructions_that_a_warp_runs_together_are_convergent(monkeypatch):
    from tpu_moe_kernels._jax import mosaic_gpu

    emitted, inline_ptx = [], mosaic_gpu.inline_ptx

    def record(text, *operands, **options):
        emitted.append((text, options.get("convergent")))
        return inline_ptx(text, *operands, **options)

    monkeypatch.setattr(mosaic_gpu, "inline_ptx", record)
    workload = Workload(LayerShape(640, 384, 6, 2), format="int4")
    jax.jit(workload.layer).trace(*layer_arguments(workload, 3)).lower(lowering_platforms=("cuda",))
    for instruction in "shfl", "ldmatrix", "mma":
        assert {convergent for text, convergent in emitted if instruction in text} == {True}, instruction
