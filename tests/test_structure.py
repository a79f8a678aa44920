"""The shape of the source that `docs/architecture.md` describes."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# For each package: its folder, and its parts in an order in which each imports only later ones.
PACKAGES = {
    "tpu_moe": (
        "tpu_moe",
        "__main__ __init__ cli benchmarking checkpoints interop migration layer losses parallel routing ops "
        "weights operation _jax gradient_sums backends mesh activations checks explanation pytree reference "
        "shapes _signals",
    ),
    "tpu_moe_kernels": ("kernels/tpu_moe_kernels", "__init__ simulator gpu tpu xla interface _jax"),
}
PRIVATE = ("jax._src", "jaxlib", "jax.experimental.mosaic")


def imports(folder):
    """Each part of a package, with each dotted name that it imports."""
    for path in (ROOT / folder).rglob("*.py"):
        part = path.relative_to(ROOT / folder).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((part, prefix + alias.name) for alias in node.names)


@pytest.mark.parametrize("package", PACKAGES)
def test_imports_point_one_way(package):
    folder, order = PACKAGES[package]
    rank = order.split().index
    own = {(part, name.split(".")[1]) for part, name in imports(folder) if name.startswith(f"{package}.")}
    assert own and not [(part, imported) for part, imported in own if rank(imported) < rank(part)]


@pytest.mark.parametrize("package", PACKAGES)
def test_jax_internals_are_behind_one_door(package):
    assert {part for part, name in imports(PACKAGES[package][0]) if name.startswith(PRIVATE)} <= {"_jax"}


def test_the_kernels_stand_alone():
    assert not [name for _, name in imports("kernels/tpu_moe_kernels") if name.split(".")[0] == "tpu_moe"]
