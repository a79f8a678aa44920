"""Runs each test that takes a `target` on every back end, and skips tests whose hardware is absent.

The simulator and the interpreter are slow, so by default they see a sample: one simulated chip and kernel
version, and on Hopper no test marked `slow`. `--whole-grid` runs everything everywhere. A real TPU runs
every version, or those that RAGGED_GATHER_VERSION and RAGGED_GATHER_REDUCE_VERSION name.
"""

import dataclasses
import gc
import importlib.util
import itertools

import jax
import pytest
from hypothesis import settings

from tests.targets import HAS_HOPPER_KERNELS, SIMULATED, Target
from tpu_moe import backends

gc.set_threshold(100_000)  # tracing makes millions of objects, which JAX's caches keep alive
jax.config.update("jax_num_cpu_devices", 8)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SIMULATED_BY_NAME = {f"{target.chip}-{target.version}": target for target in SIMULATED}
NEEDS_A_TPU = "needs a TPU"
TESTS_BETWEEN_CLEARS, finished_tests = 120, itertools.count(1)


def pytest_addoption(parser):
    parser.addoption("--whole-grid", action="store_true", help="run every shared test on every target")
    parser.addoption(
        "--simulate",
        choices=SIMULATED_BY_NAME,
        default="v7x-v2",
        help="the simulated chip and kernel version of the shared tests",
    )


def pytest_configure():
    try:
        backends.versions_to_cover()
    except ValueError as error:  # once, and not for each file that is collected
        raise pytest.UsageError(str(error)) from error


@pytest.fixture
def set_versions(monkeypatch):
    """`set_versions(gather, gather_reduce)` sets the two environment variables. None unsets one."""

    def set_versions(*versions):
        for variable, version in zip(backends.VERSION_VARIABLES.values(), versions, strict=True):
            monkeypatch.delenv(variable, raising=False)
            if version is not None:
                monkeypatch.setenv(variable, version)

    return set_versions


def pytest_generate_tests(metafunc):
    if "target" not in metafunc.fixturenames:
        return
    option, marker = metafunc.config.getoption, metafunc.definition.get_closest_marker
    places = [Target("hopper")]
    for gather, reduce in backends.versions_to_cover():
        places.append(Target("tpu", version=gather, reduce_version=None if reduce == gather else reduce))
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
        pytest.skip(NEEDS_A_TPU)
    if item.get_closest_marker("gpu") and getattr(jax.devices()[0], "compute_capability", None) != "9.0":
        pytest.skip("needs a Hopper GPU")


def pytest_runtest_logfinish():
    """Each compiled program holds memory mappings, and XLA crashes at Linux's limit of 65,530 a process."""
    if next(finished_tests) % TESTS_BETWEEN_CLEARS == 0:
        jax.clear_caches()
        gc.collect()


def pytest_sessionfinish():
    gc.freeze()  # pytest's last collections would take many seconds


def pytest_terminal_summary(terminalreporter):
    """A run that only skips would otherwise look like a success."""
    stats = terminalreporter.stats
    has_skipped_tpu_tests = any(NEEDS_A_TPU in str(report.longrepr) for report in stats.get("skipped", ()))
    if has_skipped_tpu_tests and not stats.keys() & {"passed", "failed"}:
        message = f"No test ran, since JAX has no TPU here: {_why_no_tpu()}."
        terminalreporter.write_line(message, yellow=True, bold=True)
        terminalreporter.write_line("`tpu-moe check` runs the same kernels on a simulated TPU.")


def _why_no_tpu():
    if (platforms := jax.config.jax_platforms) and not platforms.startswith("tpu"):
        return f"JAX_PLATFORMS is {platforms!r}; on a TPU host, unset it"
    if importlib.util.find_spec("libtpu") is None:
        return "libtpu is not installed; on a TPU host, run `pip install -e '.[tpu]'`"
    return "libtpu found no chip, or another process holds it; JAX_PLATFORMS=tpu shows its error"
