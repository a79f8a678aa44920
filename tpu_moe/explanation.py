"""`Explanation`: the steps that a back end reports while a call is traced."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from tpu_moe_kernels.interface.backend import Backend, Step


class Explanation(str):
    """The text that `explain` returns, with its parts as attributes."""

    backend: str
    reason: str
    steps: tuple[Step, ...]

    @staticmethod
    def of(backend: Backend, function: Callable[..., Any], *arrays: Any, **options: Any) -> "Explanation":
        """Traces `function(backend, *arrays, **options)`."""
        steps: list[Step] = []
        # A new listener is a new cache key, so jit traces the call again.
        listening = dataclasses.replace(backend, listener=lambda step: steps.append(step))
        jax.eval_shape(lambda *arrays: function(listening, *arrays, **options), *arrays)

        width = max((len(step.kernel) for step in steps), default=0)
        lines = [f"  {step.kernel:{width}}  {step.detail}".rstrip() for step in steps]
        text = Explanation("\n".join([f"Back end: {backend.name}, since {backend.reason}", *lines]))
        text.backend, text.reason, text.steps = backend.name, backend.reason, tuple(steps)
        return text
