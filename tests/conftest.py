"""Runs each test that takes a `target` on every back end, and skips tests whose hardware is absent.

The simulator and the interpreter are slow, and GPU time is scarce, so they see a sample. Each test meets
one simulated chip and version, picked by its name. `--whole-grid` runs everything everywhere.
"""

import dataclasses
import zlib

import jax
import pytest
from hypothesis import settings

from tests.targets import CHIPS, VERSIONS, Target

jax.config.update("jax_num_cpu_devices", 8)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SIMULATIONS = [(chip, version) for chip in CHIPS for version in VERSIONS]
HAS_HOPPER_KERNELS = jax.__version_info__ >= (0, 11, 2)


def pytest_addoption(parser):
    parser.addoption("--whole-grid", action="store_true", help="run every shared test on every target")


def pytest_generate_tests(metafunc):
    if "target" not in metafunc.fixturenames:
        return
    marker = metafunc.definition.get_closest_marker
    whole_grid = metafunc.config.getoption("whole_grid")
    places = [Target("xla"), Target("hopper"), *(Target("tpu", version=version) for version in VERSIONS)]
    if marker("every_chip") or whole_grid:
        places += [Target("tpu", emulated=True, chip=chip, version=version) for chip, version in SIMULATIONS]
    else:
        places.append(Target("tpu", emulated=True))
    if HAS_HOPPER_KERNELS:
        places.append(Target("hopper", emulated=True))

    params = []
    for place in places:
        wanted = marker("dtypes").args if marker("dtypes") else place.dtypes[:1]
        marks = [getattr(pytest.mark, place.hardware)] if place.hardware else []
        for dtype in (dtype for dtype in wanted if dtype in place.dtypes):
            target = dataclasses.replace(place, dtype=dtype)
            params.append(pytest.param(target, id=str(target), marks=marks))
    metafunc.parametrize("target", params, indirect=True)


@pytest.fixture
def target(request):
    target = request.param
    if target.backend == "tpu" and target.emulated and target.chip is None:
        chip, version = SIMULATIONS[zlib.crc32(request.node.name.encode()) % len(SIMULATIONS)]
        return dataclasses.replace(target, chip=chip, version=version)
    return target


@pytest.hookimpl(tryfirst=True)  # before -m reads the markers
def pytest_collection_modifyitems(config, items):
    kept, dropped = [], []
    for item in items:
        target = item.callspec.params.get("target") if hasattr(item, "callspec") else None
        runs = not isinstance(target, Target) or _sample(item, target, config.getoption("whole_grid"))
        (kept if runs else dropped).append(item)
    items[:] = kept
    config.hook.pytest_deselected(items=dropped)


def _sample(item, target, whole_grid):
    """Whether a shared test runs on this target. Marks it as slow or version-sensitive there."""
    marker = item.get_closest_marker
    if marker("large"):
        return target.hardware is not None
    if target.backend == "hopper" and marker("extra") and not whole_grid:
        return False
    if target.backend == "tpu" and target.emulated and marker("extra"):
        item.add_marker("slow")
    if target.backend == "hopper" and target.emulated:
        if not marker("on_interpreter"):
            item.add_marker("slow")
        if marker("on_interpreter") or marker("decodes_weights"):
            item.add_marker("versions")
        # Decoded weights reach wgmma from registers, which the older interpreter lacks.
        return jax.__version_info__ >= (0, 12) or not marker("decodes_weights")
    return True


def pytest_runtest_setup(item):
    if item.get_closest_marker("tpu") and jax.default_backend() != "tpu":
        pytest.skip("needs a TPU")
    if item.get_closest_marker("gpu") and getattr(jax.devices()[0], "compute_capability", None) != "9.0":
        pytest.skip("needs a Hopper GPU")
