"""`Experts` as a parameter tree: its leaves' names, `unpack`, Orbax, older checkpoints and `jax.export`."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax import export

import tpu_moe
from tests.format_1 import CASES as OLD_CASES
from tests.inputs import random_layer
from tests.parallel.meshes import make_mesh
from tests.parallel.test_placement import FORMATS as PLACED_FORMATS
from tests.targets import HAS_HOPPER_KERNELS, assert_close
from tpu_moe import Experts, Parallel, activations, fused_moe_gmm, place, reference
from tpu_moe_kernels.simulator import chip_mesh

slow = pytest.mark.slow
FORMATS = {
    "int4_zero_points": lambda e: e.quantize("int4", (32, 1), zero_point=True),
    "mxfp4": PLACED_FORMATS["mxfp4"],
    "act_order_in_wide_blocks": PLACED_FORMATS["act_order_in_wide_blocks"],
    "floats": lambda e: e,
    "stack": lambda e: jax.tree.map(lambda a: jnp.stack([a, a[::-1]]), e).quantize("fp8"),
    **PLACED_FORMATS,
}
EACH_FORMAT = pytest.mark.parametrize(
    "format", [pytest.param(f, marks=[slow] * (i >= 2)) for i, f in enumerate(FORMATS)]
)


def layer_in(format):
    x, experts, routing = random_layer(0, "bfloat16", 8, 136, 200, num_experts=3, biases=True)
    return x, FORMATS[format](experts), routing


def paths(tree):
    return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]


def assert_identical(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_array_equal(np.asarray(a).astype(np.float64), np.asarray(b).astype(np.float64))


def save(folder, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "saved", tree)


def restore(folder, like=None):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(folder / "saved", like)


def test_the_names_of_the_leaves():
    experts = random_layer(0, "float32", hidden=72, intermediate=40, biases=True)[1]
    biases = [".gate_bias", ".up_bias", ".down_bias"]
    assert paths(experts) == [".gate", ".up", ".down", *biases]
    assert paths(experts.pack("hopper"))[2:] == [".down.hopper_v2_float_values", *biases]
    assert paths(PLACED_FORMATS["fused"](experts)) == [".gate_up", ".down", ".gate_up_bias", ".down_bias"]

    def of_down(*arguments, backend="xla", **options):
        packed = jax.eval_shape(lambda: experts.quantize(*arguments, **options).pack(backend))
        return [path.removeprefix(".down.") for path in paths(packed) if path.startswith(".down.")]

    assert of_down("nvfp4") == ["float4_e2m1fn_values", "scale", "global_scale"]
    assert of_down("int4", zero_point=True) == ["uint4_values", "scale", "uint4_zero_point"]
    assert of_down("int4", (8, 1), backend="hopper") == [
        f"hopper_v2_int4_{name}" for name in ("values", "scale", "extreme_scales")
    ]
    assert of_down("mxfp4", backend="tpu") == [
        f"tpu_bits_v2_float4_e2m1fn_{name}" for name in ("values", "scale")
    ]


def test_trees_of_specs_and_labels():
    x, experts, routing = random_layer(0, "float32")
    with jax.set_mesh(make_mesh({"ep": 2})):
        placed = jax.device_put(experts, Experts(jax.P("ep"), jax.P("ep"), jax.P(None, "ep")))
    assert (placed.up.sharding.spec, placed.down.sharding.spec) == (jax.P("ep"), jax.P(None, "ep"))
    labels = Experts("frozen", "frozen", "trained")
    assert jax.tree.structure(labels) == jax.tree.structure(experts) and labels.down == "trained"
    with pytest.raises(TypeError, match="pass Experts whose leaves are arrays"):
        fused_moe_gmm(x, labels, routing)


@EACH_FORMAT
@pytest.mark.parametrize("backend", ["hopper", "tpu"])
def test_packed_on_any_host_saved_restored_and_unpacked(tmp_path, format, backend):
    experts = layer_in(format)[1]
    trees = {"plain": experts.unpack(), "packed": experts.pack(backend)}
    save(tmp_path, trees)
    restored = restore(tmp_path, trees)
    assert_identical(restored, trees)
    assert_identical(restored["packed"].unpack(), trees["plain"])


@pytest.mark.parametrize("chip", ["v5p", "v6e", "v7x"])
def test_every_tpu_reads_in_place_what_a_host_packed(chip):
    x, experts, routing = jax.eval_shape(lambda: layer_in("mxfp4"))
    packed = jax.eval_shape(lambda e: e.pack("tpu"), experts)
    with jax.sharding.use_abstract_mesh(chip_mesh(chip)):
        assert "weight_copy" not in tpu_moe.explain(x, packed, routing, backend="tpu")


@EACH_FORMAT
@pytest.mark.slow
def test_placed_experts_restore_on_another_mesh(tmp_path, format):
    x, experts, routing = layer_in(format)
    mesh = make_mesh({"e": 4, "t": 2}, explicit=format in ("mxfp4", "floats"))
    placed = place(experts, Parallel(mesh, expert_axis="e", tensor_axis="t"), backend="hopper")
    save(tmp_path, placed.unpack())
    restored = restore(tmp_path, experts.unpack())
    assert_identical(restored, experts.unpack())

    parallel, pick = (
        Parallel(make_mesh({"e": 8}), expert_axis="e"),
        lambda e: e.layer(1) if e.num_layers else e,
    )
    y = fused_moe_gmm(x, pick(place(restored, parallel)), routing, parallel=parallel)
    assert_close(y, reference.fused_moe_gmm(x, pick(experts), routing), "bfloat16")


def test_a_checkpoint_cannot_be_restored_as_another_format_layout_or_grid(tmp_path):
    floats = random_layer(0, "bfloat16")[1]
    grids = [Parallel(make_mesh({"e": e, "t": 2}), expert_axis="e", tensor_axis="t") for e in (4, 2)]
    pairs = [
        [place(floats, parallel) for parallel in grids],
        [floats.quantize("int4", (32, 1)).pack("hopper"), floats.quantize("mxfp4").pack("hopper")],
        [floats.quantize("int4", (32, 1)).unpack(), floats.quantize("mxfp4").unpack()],
    ]
    for folder, (saved, other) in zip("abc", pairs, strict=True):
        assert [a.shape for a in jax.tree.leaves(saved)] == [a.shape for a in jax.tree.leaves(other)]
        save(tmp_path / folder, saved)
        with pytest.raises(ValueError, match="do not match"):
            restore(tmp_path / folder, other)


def format_1_tree(name):
    """As Orbax restores what version 0.1.0 saved."""
    with np.load(Path(__file__).parent / "format_1.npz") as file:
        return json.loads(
            str(file[name]),
            object_hook=lambda o: file[o["array"]].view(jnp.dtype(o["dtype"])) if "array" in o else o,
        )


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[slow] * (n not in ("floats", "fp8", "hopper int4"))) for n in OLD_CASES]
)
def test_checkpoints_of_format_1_open(tmp_path, name):
    today = {"step": jnp.int32(7), "layers": [OLD_CASES[name]()]}
    save(tmp_path, format_1_tree(name))
    migrated = tpu_moe.migrate(restore(tmp_path), like=jax.eval_shape(lambda: today))
    assert_identical(migrated, {"step": today["step"], "layers": [today["layers"][0].unpack()]})


def test_a_matrix_of_format_1_outside_any_experts_opens():
    saved, today = format_1_tree("fp8")["layers"][0]["output"]["matrix"], OLD_CASES["fp8"]().down
    assert_identical(tpu_moe.migrate({"rhs": saved}, like={"rhs": today}), {"rhs": today})


def test_migrating_into_another_model_is_an_error():
    like = {"step": 0, "layers": [OLD_CASES["floats"]()]}
    with pytest.raises(ValueError, match=r"saved\['layers'\]\[0\] is not what version 0.1.0 stores"):
        tpu_moe.migrate(format_1_tree("fp8"), like)


@pytest.mark.versions
@pytest.mark.parametrize(
    ("activation", "format"), [(activations.ClampedSwiglu(3), "int4"), (lambda gate: gate * gate, None)]
)
def test_an_exported_layer_is_serialised_and_called(activation, format):
    x, experts, _ = random_layer(0, "float32", activation=activation)
    experts = experts if format is None else experts.quantize(format).pack("hopper")

    def block(x, experts):
        routing = tpu_moe.route(x[:, :4], 2)
        return fused_moe_gmm(x, experts, routing), routing

    restored = export.deserialize(export.export(jax.jit(block))(x, experts).serialize())
    assert_identical(restored.call(x, experts), jax.jit(block)(x, experts))


@pytest.mark.versions
@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_the_xla_loop_is_exported_for_an_accelerator_only_by_name(platform):
    arguments = random_layer(0, "bfloat16")

    def exported(backend):
        return export.export(jax.jit(lambda *a: fused_moe_gmm(*a, backend=backend)), platforms=[platform])(
            *arguments
        )

    with pytest.raises(ValueError, match=r"with no kernel, since the device is cpu.*backend='xla'"):
        exported(None)
    assert exported("xla").serialize()


@pytest.mark.versions
@pytest.mark.parametrize("platform", ["tpu", "cuda"] if HAS_HOPPER_KERNELS else ["tpu"])
def test_the_kernels_are_exported_for_a_named_chip(platform):
    h100 = jax.sharding.AbstractDevice(device_kind="NVIDIA H100", num_cores=132, platform="gpu")
    mesh, kernel = {
        "tpu": (chip_mesh("v7x"), "tensor_core_gmm"),
        "cuda": (jax.sharding.AbstractMesh((), (), abstract_device=h100), "hopper_gmm"),
    }[platform]
    arguments = jax.eval_shape(lambda: random_layer(0, "bfloat16"))
    with jax.sharding.use_abstract_mesh(mesh):
        exported = export.export(jax.jit(fused_moe_gmm), platforms=[platform])(*arguments)
    assert kernel in export.deserialize(exported.serialize()).mlir_module()


def test_placed_experts_are_exported():
    x, experts, routing = random_layer(0, "float32")
    parallel = tpu_moe.Parallel(make_mesh({"ep": 2, "tp": 2}), expert_axis="ep", tensor_axis="tp")
    arguments = parallel.replicate(x), tpu_moe.place(experts, parallel), parallel.replicate(routing)
    layer = jax.jit(lambda *a: fused_moe_gmm(*a, parallel=parallel))
    restored = export.deserialize(export.export(layer)(*arguments).serialize())
    assert_identical(restored.call(*arguments), layer(*arguments))
