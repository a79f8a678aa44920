"""Which way round a layer's stacks of experts are stored.

Where a family's float stacks are `[E, inputs, outputs]`, some quantisers keep that order and others use
their own, and Qwen3-VL's floats come in both. No config records it. A square matrix fits either way, but
gate-and-up is square if H = 2I and down if H = I, so the two together fit only one.
"""

from collections.abc import Mapping
from dataclasses import replace

from tpu_moe.checkpoints.family import Family
from tpu_moe.checkpoints.linear import FLOATS, Linear, Parts
from tpu_moe.checkpoints.modules import Expert
from tpu_moe.checkpoints.schemes import Scheme, decode


def oriented(experts: list[Expert], family: Family, schemes: Mapping[str, Scheme]) -> list[Expert]:
    first = experts[0].projections().values()
    if experts[0].down.stack is None or True not in family.stacks_input_first:
        return experts

    def may_be(linear: Linear, wanted: bool) -> bool:
        is_fixed = Parts([linear]).dtype("weight") in FLOATS and wanted not in family.stacks_input_first
        return not wanted if is_fixed else wanted

    fitting, faults = [], []
    for order in dict.fromkeys(tuple(may_be(linear, wanted) for linear in first) for wanted in (False, True)):
        try:
            for linear, is_transposed in zip(first, order, strict=True):
                decode([replace(linear, is_transposed=is_transposed)], schemes[linear.name])
        except ValueError as error:
            faults.append(str(error))
        else:
            fitting.append(order)
    if not fitting:
        raise ValueError(". With its axes the other way round, ".join(dict.fromkeys(faults)))
    if len(fitting) > 1:
        raise ValueError(
            f"the stacks beside {experts[0].down.name} fit config.json with their axes in either order, and "
            "this family's are written in both; load a release that stores the experts one by one"
        )
    return [
        Expert._make(m and replace(m, is_transposed=t) for m, t in zip(expert, fitting[0], strict=True))
        for expert in experts
    ]
