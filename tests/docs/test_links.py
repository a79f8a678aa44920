"""The files, headings and source paths that the pages name exist."""

import re

import pytest

from tests.docs.pages import PAGES, ROOT, block

PACKAGES = ROOT / "tpu_moe", ROOT / "kernels" / "tpu_moe_kernels"


def prose(path):
    return re.sub(r"^```.*?^```", "", path.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(ROOT / page)):
        path = (ROOT / page).parent / file if file else ROOT / page
        assert path.exists() and (not anchor or anchor in anchors(path)), f"{file}#{anchor}"


@pytest.mark.parametrize("page", PAGES)
def test_source_paths(page):
    named = set(re.findall(r"`(\w+/(?:\w+/)*(?:\w+\.py)?)`", prose(ROOT / page)))
    named.discard("tests/pallas/")  # JAX's own, as is the next
    named.discard("tests/pallas/tpu_sparsecore_pallas_test.py")
    files = [str(path) + "/" * path.is_dir() for package in PACKAGES for path in package.rglob("*")]
    assert [n for n in named if not (ROOT / n).exists() and not any(f.endswith(f"/{n}") for f in files)] == []


def test_the_tree_shows_every_module():
    trees = block("docs/architecture.md", "kernels/tpu_moe_kernels/").split("\n\n")
    for package, tree in zip(PACKAGES, trees, strict=True):
        modules = {path.name for path in package.glob("[!_]*.py")}
        folders = {f"{path.parent.name}/" for path in package.glob("*/__init__.py")}
        assert modules | folders <= set(tree.split())
