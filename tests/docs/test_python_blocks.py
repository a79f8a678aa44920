"""Runs each Python block as its page has it, in each dtype that it allows, and checks the result."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tpu_moe
from tests.docs.pages import PAGES, ROOT, block, blocks
from tests.format_1 import CASES as FORMAT_1_CASES
from tests.inputs import normal, random_experts, random_layer, routing_of, scalar_experts, unit_rows
from tests.targets import as_floats, assert_close
from tests.test_stored_format import assert_identical, format_1_tree, restore, save
from tpu_moe import reference

# Each block's page, and text that only it holds there.
BLOCKS = {
    "readme": ("README.md", "tpu_moe.fused_moe_gmm("),
    "migration": ("CHANGELOG.md", "tpu_moe.migrate("),
    "layer": ("docs/api.md", "y = tpu_moe.fused_moe_gmm(x, experts, routing)"),
    "Experts": ("docs/api.md", "Experts(gate, up, down, *"),
    "specs": ("docs/api.md", "specs = "),
    "export": ("docs/api.md", "jax.export.export("),
    "scan over indices": ("docs/api.md", "jax.lax.scan"),
    "route": ("docs/api.md", "route(logits, top_k, *"),
    "appended shared expert": ("docs/api.md", "experts.append(shared)"),
    "checkpoint": ("docs/checkpoints.md", "load_moe_block("),
    "saving": ("docs/checkpoints.md", "checkpointer.save("),
    "scan over routers": ("docs/examples.md", "jax.lax.scan"),
    "flax": ("docs/examples.md", "nnx.Module"),
    "gradients": ("docs/gradients.md", "jax.grad(loss)"),
    "straight-through": ("docs/gradients.md", "def straight_through"),
    "interop": ("docs/interop.md", "import fused_moe_func"),
    "parallel": ("docs/parallel.md", "tpu_moe.Parallel("),
    "split tokens": ("docs/parallel.md", "jax.set_mesh("),
    "reader": ("docs/parallel.md", "place_from("),
    "shard_map": ("docs/parallel.md", "@jax.shard_map"),
    "quantize": ("docs/quantization.md", "experts.quantize("),
    "Quantized": ("docs/quantization.md", "Quantized(values, scale, zero_point=None"),
    "own kernel": ("docs/simulator.md", "def scaled_gather"),
    "hardware rules": ("docs/simulator.md", "[checked]"),
    "shared test": ("docs/testing.md", "def test_layer"),
}

each_dtype = pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])


def run(name, **inputs):
    """The variables after the block, which may take the README's imports for granted."""
    variables = {"jax": jax, "jnp": jnp, "P": jax.P, "tpu_moe": tpu_moe} | inputs
    exec(compile(block(*BLOCKS[name]), BLOCKS[name][0], "exec"), variables)
    return variables


def assert_result(actual, expected, dtype):
    assert actual.dtype == dtype
    assert_close(actual, expected, dtype)


def routed(logits, top_k):
    return routing_of(*reference.route(logits, top_k))


def cancelling_experts(count, dtype):
    """On `unit_rows`, the first gives 80000 and the last -79200. Float16 holds only their sum."""
    return scalar_experts([(32, 25, 100), *[(0, 0, 0)] * (count - 2), (32, 25, -99)], dtype)


@pytest.mark.parametrize("page", PAGES)
def test_every_block_has_a_test(page):
    tested = [block(*place) for place in BLOCKS.values() if place[0] == page]
    assert [code for code in blocks(page, "python") if code not in tested] == []


@pytest.mark.parametrize("name", ["Experts", "route", "Quantized"])
def test_signatures(name):
    def parameters(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    exec(f"def {block(*BLOCKS[name]).strip()}: ...", variables := {})
    documented = parameters(variables[name])
    assert documented == parameters(getattr(tpu_moe, name))[: len(documented)]


def test_the_flax_module_is_that_of_the_example():
    assert block(*BLOCKS["flax"]) in (ROOT / "examples" / "flax_nnx.py").read_text("utf-8")


def test_the_readme(capsys):
    exec(block(*BLOCKS["readme"]), variables := {})
    expected = reference.fused_moe_gmm(variables["x"], variables["experts"], variables["routing"])
    assert_result(variables["y"], expected, "bfloat16")
    assert "Back end: " in capsys.readouterr().out


@each_dtype
def test_the_layer(dtype):
    x, experts, routing = random_layer(0, dtype)
    y = run("layer", x=x, experts=experts, routing=routing)["y"]
    assert_result(y, reference.fused_moe_gmm(x, experts, routing), dtype)


@each_dtype
def test_quantize(dtype):
    x, experts, routing = random_layer(0, dtype)
    after = run("quantize", x=x, experts=experts, routing=routing)
    assert_result(after["y"], reference.fused_moe_gmm(x, after["small"], routing), dtype)
    assert reference.relative_error(after["small"].dequantize().up, experts.up) < 0.1  # the page has 8.25%


def test_trees_of_specs_and_labels():
    after, structure = run("specs"), jax.tree.structure(random_layer(0, "bfloat16")[1])
    assert jax.tree.structure(after["specs"]) == jax.tree.structure(after["labels"]) == structure


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])  # those of the TPU's kernels
def test_export(dtype):
    x, experts, routing = random_layer(0, dtype)
    data = run("export", x=x, experts=experts, routing=routing)["data"]
    assert "tensor_core_gmm" in jax.export.deserialize(data).mlir_module()


@each_dtype
def test_saving_on_one_mesh_and_restoring_on_another(dtype, tmp_path):
    x, experts, routing = random_layer(0, dtype)
    first = tpu_moe.Parallel(jax.make_mesh((4, 2), ("ep", "tp")), expert_axis="ep", tensor_axis="tp")
    second = tpu_moe.Parallel(jax.make_mesh((8,), ("ep",)), expert_axis="ep")
    like = jax.tree.map(jnp.zeros_like, experts)
    after = run(
        "saving", placed=tpu_moe.place(experts, first), path=tmp_path / "a", like=like, parallel=second
    )
    y = tpu_moe.fused_moe_gmm(x, after["placed"], routing, parallel=second)
    assert_result(y, reference.fused_moe_gmm(x, experts, routing), dtype)


@pytest.mark.parametrize("name", ["floats", "fp8", "hopper int4"])
def test_the_migration(name, tmp_path):
    expected = {"step": jnp.int32(7), "layers": [FORMAT_1_CASES[name]().unpack()]}
    save(tmp_path, format_1_tree(name))
    paths = {"old_path": tmp_path / "saved", "new_path": tmp_path / "new" / "saved"}
    run("migration", state=jax.eval_shape(lambda: expected), **paths)
    assert_identical(restore(tmp_path / "new", expected), expected)


@each_dtype
def test_an_appended_shared_expert(dtype):
    (x, experts, routing), rng = random_layer(0, dtype), np.random.default_rng(1)
    shared, gate = random_experts(rng, 1, 128, 128, dtype), normal(rng, (len(x),), dtype)
    y = run("appended shared expert", x=x, experts=experts, routing=routing, shared=shared, gate=gate)["y"]
    assert_result(y, reference.fused_moe_gmm(x, experts, routing, shared=(shared, gate)), dtype)


@each_dtype
@pytest.mark.parametrize("name", ["scan over indices", "scan over routers"])
def test_scans(name, dtype):
    rng = np.random.default_rng(0)
    layers = [random_experts(rng, 8, 128, 128, dtype, gain=2.0) for _ in range(2)]
    x, routers = normal(rng, (12, 128), dtype), normal(rng, (2, 128, 8), dtype, 0.02)
    after = run(name, x=x, layers=layers, experts_of_each_layer=layers, routers=routers, top_k=8)
    for experts, router in zip(layers, routers, strict=True):
        x = as_floats(x) + reference.fused_moe_gmm(x, experts, routed(as_floats(x) @ as_floats(router), 8))
    assert_result(after["x"], x, dtype)


@each_dtype
@pytest.mark.parametrize("target_scale", [1.0, 300.0])  # the square of 256 overflows float16
@pytest.mark.slow
def test_gradients(dtype, target_scale):
    (x, experts, _), rng = random_layer(0, dtype, tokens=64), np.random.default_rng(1)
    router, target = normal(rng, (128, 4), dtype, 0.1), normal(rng, x.shape, dtype, target_scale)
    after = run("gradients", x=x, experts=experts, router=router, target=target)

    def dense_loss(router, gate, up, down):
        scores = jax.nn.softmax(x.astype("float32") @ router)
        is_chosen = scores >= jnp.sort(scores)[:, -2:-1]
        weights = is_chosen * scores / (is_chosen * scores).sum(1, keepdims=True)
        y = jnp.einsum("te,eth->th", weights, (jax.nn.silu(x @ gate) * (x @ up)) @ down)
        return jnp.mean((y - target) ** 2) + 0.01 * 4 * is_chosen.mean(0) / 2 @ scores.mean(0)

    arrays = [array.astype("float32") for array in (router, experts.gate, experts.up, experts.down)]
    loss, expected = jax.jit(jax.value_and_grad(dense_loss, range(4)))(*arrays)
    gradients = after["d_router"], after["d_experts"].gate, after["d_experts"].up, after["d_experts"].down
    actual = after["loss"]((router, experts), x, target), *gradients
    for value, wanted in zip(actual, (loss, *expected), strict=True):
        assert reference.relative_error(value, wanted) <= reference.TOLERANCES[dtype]


@each_dtype
def test_straight_through(dtype):
    x, experts, routing = random_layer(0, dtype)
    straight_through = run("straight-through")["straight_through"]

    def loss(experts):
        return tpu_moe.fused_moe_gmm(x, experts, routing, out_dtype=jnp.float32).sum()

    rounded = experts.quantize("int4").dequantize()
    assert_identical(straight_through(experts), rounded)
    assert_identical(jax.grad(lambda e: loss(straight_through(e)))(experts), jax.grad(loss)(rounded))


@each_dtype
def test_interop(dtype):
    x, experts, _ = random_layer(0, dtype, tokens=16, num_experts=16)
    logits = normal(np.random.default_rng(1), (16, 16), dtype)
    after = run(
        "interop",
        hidden_states=x,
        w1=jnp.concatenate([experts.gate, experts.up], axis=-1),
        w2=experts.down,
        gating_output=logits,
        mesh=jax.make_mesh((2, 4), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2),
        **dict.fromkeys(["w1_scale", "w2_scale", "w1_bias", "w2_bias"]),
    )
    assert_result(after["y"], reference.fused_moe_gmm(x, experts, routed(logits, 10)), dtype)


@each_dtype
def test_parallel_and_placing_from_a_reader(dtype):
    (x, experts, _), rng = random_layer(0, dtype, tokens=16, num_experts=8), np.random.default_rng(1)
    logits, shared = normal(rng, (16, 8), dtype), random_experts(rng, 1, 128, 128, dtype)
    after = run("parallel", x=x, logits=logits, experts=experts, shared=shared)
    assert_result(after["y"], reference.fused_moe_gmm(x, experts, routed(logits, 2), shared=shared), dtype)

    arrays = {"gate": experts.gate, "up": experts.up, "down": experts.down}
    placed = run("reader", parallel=after["parallel"], E=8, I=128, **arrays)["placed"]
    jax.tree.map(np.testing.assert_array_equal, placed, after["experts"])


@each_dtype
def test_tokens_stay_split_with_no_parallel(dtype):
    x, experts, routing = random_layer(0, dtype, tokens=16)
    after = run("split tokens", x=x, experts=experts, routing=routing)
    assert after["y"].sharding.is_equivalent_to(after["x"].sharding, 2)
    assert_result(after["y"], reference.fused_moe_gmm(x, experts, routing), dtype)


def run_shard_map(x, experts, routing):
    with jax.set_mesh(mesh := jax.make_mesh((8,), ("ep",))):
        return jax.jit(run("shard_map", mesh=mesh)["layer"])(x, jax.device_put(experts, jax.P("ep")), routing)


@each_dtype
def test_shard_map(dtype):
    layer = random_layer(0, dtype, num_experts=8, top_k=8)
    assert_result(run_shard_map(*layer), reference.fused_moe_gmm(*layer), dtype)


def test_shard_map_sums_parts_that_overflow_float16():
    y = run_shard_map(unit_rows(1, "float16"), cancelling_experts(8, "float16"), routing_of([[0, 7]], 1.0))
    assert y.dtype == "float16" and y[0, 0] == 800


def test_unreduced_parts_that_overflow_float16():
    parallel = tpu_moe.Parallel(jax.make_mesh((8,), ("ep",)), expert_axis="ep", reduce=False)
    layer = unit_rows(1, "float16"), cancelling_experts(8, "float16"), routing_of([[0, 7]], 1.0)
    parts = tpu_moe.fused_moe_gmm(*layer, parallel=parallel)
    assert parts.dtype == "float32" and parts.sum(0).astype("float16")[0, 0] == 800


@pytest.mark.versions
def test_the_simulators_page():
    exec(block(*BLOCKS["own kernel"]) + block(*BLOCKS["hardware rules"]), variables := {})
    assert variables["run"].kernels[0].name == "scaled_gather"


def test_the_shared_test(target):
    variables = run("shared test", fused_moe_gmm=tpu_moe.fused_moe_gmm, random_layer=random_layer)
    variables["test_layer"](target)  # which compares with the reference


@pytest.mark.models
def test_the_checkpoint():
    x = normal(np.random.default_rng(0), (12, 1024), "bfloat16")  # the dtype that the weights are stored in
    after = run("checkpoint", x=x)
    routing = routed(as_floats(x) @ as_floats(after["block"].router), 8)
    assert_result(after["y"], reference.fused_moe_gmm(x, after["block"].experts, routing), "bfloat16")
