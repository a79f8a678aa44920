"""Runs each test that takes a `target` on every back end, and skips tests whose hardware is absent.

The simulator and the interpreter are slow, so by default they see a sample: one simulated chip and kernel
version, and on Hopper no test marked `slow`. `--whole-grid` runs everything everywhere.
"""

import dataclasses

import jax
import pytest
from hypothesis import settings

from tests.targets import HAS_HOPPER_KERNELS, SIMULATED, VERSIONS, Target

jax.config.update("jax_num_cpu_devices", 8)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SIMULATED_BY_NAME = {f"{target.chip}-{target.version}": target for target in SIMULATED}


def pytest_addoption(parser):
    parser.addoption("--whole-grid", action="store_true", help="run every shared test on every target")
    parser.addoption(
        "--simulate",
        choices=SIMULATED_BY_NAME,
        default="v7x-v2",
        help="the simulated chip and kernel version of the shared tests",
    )


def pytest_generate_tests(metafunc):
    if "target" not in metafunc.fixturenames:
        return
    option, marker = metafunc.config.getoption, metafunc.definition.get_closest_marker
    places = [Target("hopper"), *(Target("tpu", version=version) for version in VERSIONS)]
    if not marker("large"):
        places.append(Target("xla"))
        places += SIMULATED if option("whole_grid") else [SIMULATED_BY_NAME[option("simulate")]]
        # Decoded weights reach wgmma from registers, which the older interpreter lacks.
        if HAS_HOPPER_KERNELS and (jax.__version_info__ >= (0, 12) or not marker("decodes_weights")):
            places.append(Target("hopper", emulated=True))

    params = []
    for place in places:
        wanted = marker("dtypes").args if marker("dtypes") else place.dtypes[:1]
        marks = [getattr(pytest.mark, place.hardware)] if place.hardware else []
        for dtype in (dtype for dtype in wanted if dtype in place.dtypes):
            target = dataclasses.replace(place, dtype=dtype)
            params.append(pytest.param(target, id=str(target), marks=marks))
    metafunc.parametrize("target", params)


@pytest.hookimpl(tryfirst=True)  # before -m reads the markers
def pytest_collection_modifyitems(config, items):
    kept, dropped = [], []
    for item in items:
        target = item.callspec.params.get("target") if hasattr(item, "callspec") else None
        marker, is_hopper = item.get_closest_marker, getattr(target, "backend", None) == "hopper"
        is_left_out = is_hopper and marker("slow") and not config.getoption("whole_grid")
        (dropped if is_left_out else kept).append(item)
        if is_hopper and target.emulated and not marker("versions"):
            item.add_marker("slow")
            if marker("decodes_weights"):
                item.add_marker("versions")  # only CI's newest JAX can run it
    items[:] = kept
    config.hook.pytest_deselected(items=dropped)


def pytest_runtest_setup(item):
    if item.get_closest_marker("tpu") and jax.default_backend() != "tpu":
        pytest.skip("needs a TPU")
    if item.get_closest_marker("gpu") and getattr(jax.devices()[0], "compute_capability", None) != "9.0":
        pytest.skip("needs a Hopper GPU")
