"""Runs the Hopper kernels on a CPU, in JAX's GPU interpreter."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax

_interpreting = jax.make_user_context(default_value=False)


def interpreting() -> bool:
    return _interpreting.value


@contextmanager
def interpret() -> Iterator[None]:
    """Makes calls on a CPU take the Hopper path, slowly. Each PTX helper runs as its plain Pallas twin."""
    with _interpreting(True):
        yield
