"""The table of back ends, and the choice among them.

The TPU package imports Pallas, which is slow to load, so each back end is imported only when it is used.
"""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractDevice, AbstractMesh, Mesh

from tpu_moe import checks
from tpu_moe_kernels.interface.backend import Backend, Problem, emulated_device
from tpu_moe_kernels.xla import XlaBackend

VERSIONS = ("v1", "v2", "one_hot")
VERSION_VARIABLES = {"gather": "RAGGED_GATHER_VERSION", "gather_reduce": "RAGGED_GATHER_REDUCE_VERSION"}

_chosen_versions = jax.make_user_context(())  # (kernel, version) pairs


@contextmanager
def kernel_versions(*, gather: str | None = None, gather_reduce: str | None = None) -> Iterator[None]:
    """Picks how a TPU gathers and reduces rows inside the block, over the environment variables.

    "v1" and "v2" are SparseCore kernels, and with "one_hot" the TensorCore moves the rows.
    The choice is part of jit's cache key, so it reaches functions that are already jitted.
    """
    given = {"gather": gather, "gather_reduce": gather_reduce}
    chosen = {kernel: version for kernel, text in given.items() if (version := parse_version(kernel, text))}
    with _chosen_versions(tuple(sorted((dict(_chosen_versions.value) | chosen).items()))):
        yield


def parse_version(name: str, text: str | None) -> str | None:
    """One of `VERSIONS`, or None for unset."""
    version = (text.strip().lower() or None) if isinstance(text, str) else text
    if version is not None and version not in VERSIONS:
        raise ValueError(f"{name} is {text!r}; use 'v1' or 'v2' (SparseCore) or 'one_hot', or leave it unset")
    return version


def _version(kernel: str, keywords: dict[str, str | None]) -> str | None:
    variable = VERSION_VARIABLES[kernel]
    return (
        parse_version("version", keywords.get(kernel))
        or dict(_chosen_versions.value).get(kernel)
        or parse_version(variable, os.environ.get(variable))
    )


def versions_to_cover() -> list[tuple[str, str]]:
    """The (gather, gather_reduce) pairs that a check should run: those that are set, and else every one."""
    gather, reduce = (_version(kernel, {}) for kernel in VERSION_VARIABLES)
    return list(dict.fromkeys((gather or version, reduce or version) for version in VERSIONS))


def simulate(chip: str, **options: Any) -> AbstractContextManager[Any]:
    """Makes calls on a CPU take the TPU path of "v5p", "v6e" or "v7x".

    `with simulate("v7x") as run:` leaves each SparseCore kernel that ran, with its HBM traffic, in
    `run.kernels`. The options are those of `tpu_moe_kernels.simulator.simulate`.
    """
    from tpu_moe_kernels import simulator

    return simulator.simulate(chip, **options)


def _tpu(device: Any, versions: dict[str, Any]) -> Backend | str:
    from tpu_moe_kernels.tpu import TpuBackend

    return (
        TpuBackend(**versions) if device is None else TpuBackend(device_kind=device.device_kind, **versions)
    )


def _hopper(device: Any, versions: dict[str, Any]) -> Backend | str:
    from tpu_moe_kernels.gpu import hopper

    if device is None:
        return hopper.HopperBackend()
    sm_count = _described(device).num_cores or hopper.HopperBackend.sm_count
    return hopper.unavailable_reason(device) or hopper.HopperBackend(sm_count=sm_count)


class _Entry(NamedTuple):
    platforms: tuple[str, ...]
    build: Callable[[Any, dict[str, Any]], Backend | str]
    """The back end for a device, or why it has none. For None it gives one that serves only to pack."""


KERNEL_BACKENDS = {"tpu": _Entry(("tpu",), _tpu), "hopper": _Entry(("gpu", "cuda"), _hopper)}
"""In order of preference. XLA comes after them, and takes any problem on any device."""

BACKENDS = (None, *KERNEL_BACKENDS, "xla")


def choose(name: str | None, problem: Problem, arguments: Any = (), **versions: str | None) -> Backend:
    """The back end for `problem`, on the device of `arguments`.

    A named back end runs its kernels or raises. With no name, it is the first that supports the problem.
    """
    checks.one_of("backend", name, BACKENDS)
    settings = {f"{kernel}_version": _version(kernel, versions) for kernel in VERSION_VARIABLES}
    if name == "xla":
        return XlaBackend(reason="backend='xla' was asked for")

    if (device := emulated_device.value) is not None:
        reason, other_device = f"a {device.device_kind} is being simulated", None
    else:
        device = _device(arguments)
        reason = f"the device is {device.device_kind}"
        other_device = None if device.device_kind == _default_device().device_kind else _described(device)

    for candidate, entry in KERNEL_BACKENDS.items():
        if name not in (None, candidate) or device.platform not in entry.platforms:
            continue
        backend = entry.build(device, settings)
        if isinstance(backend, str):
            reason += f" ({backend})"
        elif (refusal := backend.refusal(problem)) is None:
            return dataclasses.replace(backend, reason=reason, device=other_device)
        elif name is None:
            reason += f", but {refusal}"
        else:
            raise ValueError(f"backend is {name!r}, but {refusal}; pass backend=None or 'xla'")
    if name is None:
        return XlaBackend(reason=reason, is_fallback=True)
    other_way = ", run under tpu_moe.simulate('v7x')," if name == "tpu" else ""
    raise ValueError(f"backend is {name!r}, but {reason}; use such a device{other_way} or pass backend=None")


def choose_to_pack(name: str | None, problem: Problem, arguments: Any) -> Backend:
    """As `choose`, but a named back end needs no device of its own: packing runs anywhere."""
    checks.one_of("backend", name, BACKENDS)
    native = choose(None, problem, arguments)
    if name in (None, native.name):
        return native
    backend = KERNEL_BACKENDS[name].build(None, {}) if name in KERNEL_BACKENDS else XlaBackend()
    assert isinstance(backend, Backend)
    return backend


@functools.cache
def _described(device: Any) -> AbstractDevice:
    return (
        device if isinstance(device, AbstractDevice) else Mesh([device], "one").abstract_mesh.abstract_device
    )  # type: ignore[return-value]


def _device(arguments: Any) -> Any:
    """The first known of: the mesh's device, that of concrete arguments, JAX's default."""
    if (device := jax.sharding.get_abstract_mesh().abstract_device) is not None:
        return device
    for leaf in jax.tree.leaves(arguments):
        sharding = (
            jax.typeof(leaf).sharding
            if isinstance(leaf, jax.core.Tracer)
            else getattr(leaf, "sharding", None)
        )
        mesh = getattr(sharding, "mesh", None)
        if isinstance(mesh, AbstractMesh):
            if mesh.abstract_device is not None:
                return mesh.abstract_device
        elif sharding is not None:
            return next(iter(sharding.device_set))
    return _default_device()


def _default_device() -> Any:
    default = jax.default_device.value
    return default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]
