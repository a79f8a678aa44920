"""The benchmarks that no other test runs at least import."""

import importlib
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "benchmarks"


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.py")))
def test_it_imports(name):
    assert importlib.import_module(f"benchmarks.{name}").__doc__
