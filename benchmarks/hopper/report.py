"""Rewrites the tables and the chart of `docs/hopper.md` from the files in `results/`.

python -m benchmarks.hopper.report
"""

import io
import json
import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from benchmarks.hopper.cases import MODELS, RESULTS, TOKENS
from tpu_moe.cli import outputs

PAGE = RESULTS.parents[2] / "docs" / "hopper.md"
CHART = PAGE.with_suffix(".svg")
FORMATS = ("bf16", "fp8", "int4")

Result = dict[str, Any]


def load(name: str) -> list[Result]:
    return json.loads((RESULTS / f"{name}.json").read_text())["results"]


def case(result: Result) -> tuple[str, str, int, int]:
    return result["model"], result["weights"], result["shards"], result["tokens"]


def layer_results() -> list[Result]:
    """Ours, each with SGLang's figures for its case."""
    sglang = {case(result): result for result in load("sglang_layer")}
    return [
        ours | {"sglang": sglang[case(ours)], "speed_up": sglang[case(ours)]["us"] / ours["us"]}
        for ours in load("layer")
    ]


def table(header: Sequence[str], rows: Iterable[Sequence[Any]], labels: int = 1) -> str:
    """The first `labels` columns are text, and the others figures."""
    alignment = ["---"] * labels + ["--:"] * (len(header) - labels)
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in (header, alignment, *rows))


def speed_up(theirs: float, ours: float) -> str:
    return f"**{theirs / ours:.3f}**" if ours > theirs else f"{theirs / ours:.2f}"


def model_name(result: Result) -> str:
    return result["model"] + (f", 1 shard of {result['shards']}" if result["shards"] > 1 else "")


def means_table(results: Sequence[Result], ratio: Callable[[Result], float]) -> str:
    """Geometric means over the models."""

    def cell(weights: str, tokens: int) -> str:
        cases = [r for r in results if (r["weights"], r["tokens"], r["shards"]) == (weights, tokens, 1)]
        return f"{statistics.geometric_mean(map(ratio, cases)):.2f}"

    return table(["Tokens", *FORMATS], ([t, *(cell(weights, t) for weights in FORMATS)] for t in TOKENS), 0)


def summary_table() -> str:
    return means_table(layer_results(), lambda r: r["speed_up"])


def h200_table() -> str:
    on_h100 = {case(result): result["us"] for result in load("layer")}
    return means_table(load("layer_h200"), lambda r: on_h100[case(r)] / r["us"])


def layer_table() -> str:
    header = "Weights", "Model", "Tokens", "Ours", "Floor", "SGLang", "Speed-up", "MiB, ours / SGLang"
    rows = (
        (
            *(r["weights"], model_name(r), r["tokens"], r["us"], r["floor_us"]),
            *(round(r["sglang"]["us"], 1), speed_up(r["sglang"]["us"], r["us"])),
            f"{r['workspace_mib']} / {r['sglang']['workspace_mib']}",
        )
        for r in layer_results()
    )
    return table(header, rows, 2)


def wide_table() -> str:
    rows = (
        (r["model"], r["weights"], r["routing"], r["tokens"], r["us"])
        + ((r["floor_us"], f"{r['us'] / r['floor_us']:.2f}") if has_floor(r) else ("", ""))
        for r in load("wide")
    )
    return table(["Model", "Weights", "Routing", "Tokens", "Ours", "Floor", "Ours / floor"], rows, 3)


def has_floor(result: Result) -> bool:
    """The floor counts the experts that uniform routing would visit, which is too many for skewed ones."""
    return result["routing"] in ("uniform", "grouped")


def ops_table() -> str:
    sglang = {(r["operation"], r["tokens"]): r["us"] for r in load("sglang_ops")}
    rows = (
        (
            *(r["operation"], r["tokens"], r["us"], f"{r['bandwidth_share']:.0%}"),
            *(r["xla_us"], speed_up(r["xla_us"], r["us"]), sglang.get((r["operation"], r["tokens"]), "")),
        )
        for r in sorted(load("ops"), key=lambda r: r["operation"])
    )
    return table(["Operation", "Tokens", "Ours", "Of 3.2 TB/s", "XLA", "Speed-up", "SGLang"], rows)


def gradients_table() -> str:
    ours, theirs = ([r for r in load("gradients") if r["library"] == name] for name in ("tpu_moe", "tokamax"))
    rows = (
        (
            a["case"],
            a["tokens"],
            a["ms"],
            a["tflops"],
            b["ms"],
            speed_up(b["ms"], a["ms"]),
            a["mib"],
            b["mib"],
        )
        for a, b in zip(ours, theirs, strict=True)
    )
    return table(["Shape", "Tokens", "ms", "TFLOP/s", "tokamax, ms", "Speed-up", "MiB", "tokamax, MiB"], rows)


TABLES = {
    "summary": summary_table,
    "layer": layer_table,
    "h200": h200_table,
    "wide": wide_table,
    "ops": ops_table,
    "gradients": gradients_table,
}


def with_tables(page: str) -> str:
    """Puts each table after the comment `<!-- table: NAME -->`, in place of the one that is there."""
    return re.sub(r"(<!-- table: (\w+) -->\n)(\|.*\n)*", lambda found: found[1] + TABLES[found[2]](), page)


def draw_chart() -> None:
    import matplotlib
    from matplotlib.figure import Figure

    results, figure = layer_results(), Figure(figsize=(10, 3.4), layout="constrained")
    panels = figure.subplots(1, len(FORMATS), sharey=True)
    for panel, weights in zip(panels, FORMATS, strict=True):
        for model, shards in [*((model, 1) for model in MODELS), (MODELS[1], 8)]:
            line = [r for r in results if (r["model"], r["weights"], r["shards"]) == (model, weights, shards)]
            if line:
                points = [TOKENS.index(r["tokens"]) for r in line], [r["speed_up"] for r in line]
                panel.plot(*points, marker="o", label=model_name(line[0]))
        panel.axhline(1, color="black", linewidth=0.8)
        panel.set_xticks(range(len(TOKENS)), map(str, TOKENS))
        panel.set(title=weights, xlabel="Tokens")
    panels[0].set_ylabel("Speed-up over SGLang, same H100")
    panels[0].legend(fontsize="small", frameon=False)
    # The same results then give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "", "svg.fonttype": "none"}):
        figure.savefig(chart := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    outputs.write(CHART, chart.getvalue())


if __name__ == "__main__":
    outputs.write(PAGE, with_tables(PAGE.read_text("utf-8")).encode())
    draw_chart()
