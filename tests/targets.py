"""A back end as the shared tests meet it. Every call also proves which kernels ran."""

import contextlib
import re
from dataclasses import dataclass

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

import tpu_moe
from tpu_moe import reference
from tpu_moe.backends import VERSIONS
from tpu_moe_kernels.gpu import hopper

CHIPS = ("v5p", "v6e", "v7x")
HAS_HOPPER_KERNELS = jax.__version_info__ >= (0, 11, 2)

# The dtypes that each back end has kernels for. Tests that name none take the first.
DTYPES = {
    "xla": ("float32", "bfloat16", "float16"),
    "tpu": ("bfloat16", "float32"),
    "hopper": ("bfloat16", "float16"),
}

# For each operation: the XLA steps that kernels replace, and the TPU kernels that it must run.
STEPS = {
    "fused_moe_gmm": (
        {"xla_gather", "xla_gmm", "xla_gather_reduce"},
        {"ragged_gather", "tensor_core_gmm", "ragged_gather_reduce"},
    ),
    "ragged_gather": ({"xla_gather"}, {"ragged_gather"}),
    "ragged_gather_reduce": ({"xla_gather_reduce"}, {"ragged_gather_reduce"}),
    "gmm": ({"xla_gmm"}, {"tensor_core_gmm"}),
    "moe_sum_reduce": ({"xla_sum_reduce"}, set()),
    "ep_moe_pre_reorder": ({"xla_scatter_scaled"}, set()),
    "fused_add_rmsnorm": ({"xla_add_rmsnorm"}, set()),
    "weight_gradient": ({"xla_weight_gradient"}, {"tensor_core_weight_gradient"}),
    "route": ({"xla_route"}, {"tensor_core_route"}),
}
KERNEL_NAME = re.compile(r"\b(?:hopper_|tensor_core_|ragged_gather\w*_v)\w+")


@dataclass(frozen=True)
class Target:
    backend: str
    emulated: bool = False
    chip: str | None = None
    version: str | None = None
    dtype: str | None = None
    reduce_version: str | None = None  # where it is not `version`

    def __str__(self):
        place = {"tpu": "simulated", "hopper": "interpreted"}[self.backend] if self.emulated else self.backend
        return "-".join(filter(None, (place, self.chip, self.version, self.reduce_version, self.dtype)))

    @property
    def dtypes(self):
        return DTYPES[self.backend]

    @property
    def versions(self):
        return {"gather": self.version, "gather_reduce": self.reduce_version or self.version}

    @property
    def hardware(self):
        """The marker of the device that it needs."""
        return None if self.emulated else {"tpu": "tpu", "hopper": "gpu"}.get(self.backend)

    @contextlib.contextmanager
    def active(self):
        """Yields the simulation, if there is one."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(tpu_moe.kernel_versions(**self.versions))
            if self.emulated:
                yield stack.enter_context(tpu_moe.simulate(self.chip) if self.chip else hopper.interpret())
            else:
                yield None

    def pack(self, experts):
        with self.active():
            return experts.pack(self.backend)

    def run(self, operation, *args, **options):
        """Calls `operation` on this back end, and checks that its kernels did the work."""
        return self.run_inside(operation, lambda: operation(*args, backend=self.backend, **options))

    def run_inside(self, operation, function, backward=()):
        """As `run`, for a `function()` that calls `operation`, and runs the `backward` steps too."""
        with self.active() as simulation:
            names = step_names(jax.make_jaxpr(function)().jaxpr)
            result = jax.block_until_ready(function())

        steps = [STEPS[name] for name in (operation.__name__, *backward)]
        xla_steps, tpu_kernels = (set().union(*sets) for sets in zip(*steps, strict=True))
        kernels = {name for name in names if not name.startswith("xla_")}
        if self.backend == "xla":
            assert xla_steps <= names and not kernels, names
            return result
        assert kernels and not xla_steps & names, names
        assert all(name.startswith("hopper_") == (self.backend == "hopper") for name in kernels), names
        if self.backend == "tpu":
            for kernel in tpu_kernels:
                assert any(name.startswith(self._forms_of(kernel)) for name in kernels), names
            if set(self.versions.values()) == {"one_hot"}:
                assert not any(name.startswith("ragged") for name in kernels), names
        if simulation is not None:
            on_sparse_core = {name for name in kernels if name.startswith("ragged")}
            assert {run.name for run in simulation.kernels} == on_sparse_core
        return result

    def _forms_of(self, kernel):
        """The names under which a TPU runs `kernel` in this version."""
        if not kernel.startswith("ragged"):
            return kernel
        if (version := self.versions[kernel.removeprefix("ragged_")]) != "one_hot":
            return f"{kernel}_{version}"
        return "tensor_core_gmm", f"tensor_core_one_hot_{kernel.rpartition('_')[2]}"

    def check(self, operation, *args, **options):
        """Runs `operation`, and compares it with its reference."""
        result = self.run(operation, *args, **options)
        expected = getattr(reference, operation.__name__)(*args, **options)
        for actual, wanted in zip(jax.tree.leaves(result), jax.tree.leaves(expected), strict=True):
            assert actual.dtype == self.dtype
            assert_close(actual, wanted, options.get("activation_dtype") or self.dtype)
        return result


SIMULATED = [Target("tpu", True, chip, version, "bfloat16") for chip in CHIPS for version in VERSIONS]


def step_names(jaxpr):
    """The names of the Pallas kernels and of the XLA steps in a program."""
    names = set()
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("pallas_call", "mpmd_map", "core_map"):
            labels = (value for key, value in equation.params.items() if "jaxpr" not in key)
            names.update(KERNEL_NAME.findall(" ".join(map(str, labels))))
            continue
        names.update(re.findall(r"\bxla_\w+", str(equation.source_info.name_stack)))
        for inner in jaxprs_in_params(equation.params):
            names |= step_names(inner)
    return names


def as_floats(array):
    return np.asarray(array).astype(np.float64)


def assert_close(actual, expected, dtype):
    """The promised accuracy for the whole array, and a looser one for each row, so that one bad row fails."""
    actual, expected = as_floats(actual), as_floats(expected)
    assert actual.shape == expected.shape
    tolerance = reference.TOLERANCES[np.dtype(dtype).name]
    error = reference.relative_error(actual, expected)
    assert error <= tolerance, f"the relative error is {error:.2e}, over {tolerance:.0e}"
    row_errors = np.linalg.norm(actual - expected, axis=-1)
    bad_rows = np.flatnonzero(~(row_errors <= 4 * tolerance * np.linalg.norm(expected, axis=-1)))
    assert bad_rows.size == 0, f"rows {bad_rows[:10]} are wrong"
