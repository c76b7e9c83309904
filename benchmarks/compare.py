"""Reruns every CPU comparison, prints the tables of docs/performance.md and draws its chart. It takes about an hour."""

import argparse
import statistics
from pathlib import Path

import interfaces
import models
import overheads
import speculation
import sync
import throughput
from matplotlib import pyplot

CHART = Path(__file__).parent.parent / "docs" / "throughput.svg"
BARS = {  # by the key of a result: a label and a colour
    "bfloat16": ('rollout, compute_dtype="bfloat16"', "#d9480f"),
    "float32": ("rollout, float32 (the default)", "#ffa94d"),
    "vLLM": ("vLLM, bfloat16", "#748ffc"),
}
COLUMNS = {  # by the key of a result: a title and a format
    "vLLM": ("vLLM", "{:,.0f}"),
    "bfloat16": ("rollout, bfloat16", "{:,.0f}"),
    "bfloat16 ratio": ("Ratio", "{:.2f}×"),
    "float32": ("rollout, float32", "{:,.0f}"),
    "float32 ratio": ("Ratio", "{:.2f}×"),
}
CHARTED_MODEL = "135M"


def table(header, rows):
    print("\n| " + " | ".join(header) + " |\n|" + "---|" * len(header))
    for row in rows:
        print("| " + " | ".join(row) + " |", flush=True)


def draw(results):
    pyplot.rcParams |= {
        "svg.fonttype": "none",
        "svg.hashsalt": "",
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
    figure, axes = pyplot.subplots(figsize=(8, 0.55 * len(results) + 1), layout="constrained")
    for index, (key, (label, colour)) in enumerate(BARS.items()):
        places = [row + 0.27 * (index - 1) for row in range(len(results))]
        bars = axes.barh(places, [each[key] for each in results.values()], 0.25, color=colour, label=label)
        axes.bar_label(bars, fmt="%.0f", padding=3, fontsize=8)
    axes.set_yticks(range(len(results)), results)
    axes.invert_yaxis()
    axes.set_xlabel("Output tokens a second on CPU, SmolLM2-135M")
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(CHART, metadata={"Date": None, "Creator": None})


def show_throughput(flags):
    results = {}

    def rows():
        for model, case, result in throughput.against_vllm(flags.vllm_python, flags.peer_dtype, flags.rounds):
            results.setdefault(model, {})[case] = result
            yield model, case, *(form.format(result[key]) for key, (_, form) in COLUMNS.items())

    def summary(model):
        cases = results[model].values()
        ratios = (statistics.geometric_mean(each[f"{name} ratio"] for each in cases) for name in throughput.COMPUTE)
        errors = (statistics.mean(each[f"{name} error"] for each in cases) for name in ("vLLM", "bfloat16"))
        return model, *(f"{ratio:.2f}×" for ratio in ratios), *(f"{error:.2g}" for error in errors)

    table(["Model", "Workload", *(title for title, _ in COLUMNS.values())], rows())
    header = ["Model", "Mean ratio, bfloat16", "Mean ratio, float32", "vLLM's error", "Our error in bfloat16"]
    table(header, map(summary, results))
    if flags.peer_dtype == "bfloat16":
        draw(results[CHARTED_MODEL])


def show_models(_):
    ours, theirs = models.gpt2_rates()
    table(
        ["Model", "rollout", "transformers", "Ratio"],
        [("GPT-2", f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.2f}×")],
    )


def show_interfaces(_):
    others = ("Native", "SGLang", "OpenAI", "Command")
    rows = (
        (name, f"{result['Embedded']:,.0f}", *(f"{result[key]:.0%}" if key in result else "" for key in others))
        for name, result in interfaces.medians()
    )
    table(["Case", "Embedded", *others], rows)


def show_speculation(_):
    rows = ((name, f"{gain:.2f}×", f"{accepted:.0%}") for name, gain, accepted in speculation.gains())
    table(["Output", "Speed-up", "Draft tokens accepted"], rows)


def show_sync(_):
    sizes, columns = zip(*sync.timings(), strict=True)
    rows = ((name, *(f"{1e3 * column[name]:.1f}" for column in columns)) for name in columns[0])
    table(["ms", *(f"{size / 1e6:,.0f} MB" for size in sizes)], rows)


def show_overheads(flags):
    table(["", "Measured"], overheads.overheads(flags.vllm_python))


PARTS = {
    "throughput": show_throughput,
    "models": show_models,
    "interfaces": show_interfaces,
    "speculation": show_speculation,
    "sync": show_sync,
    "overheads": show_overheads,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vllm_python", help="the Python of an environment made by install-vllm")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--peer-dtype", choices=throughput.COMPUTE, default="bfloat16", help="for `throughput`")
    parser.add_argument("--rounds", type=int, choices=(1, 2, 3), default=throughput.ROUNDS, help="for `throughput`")
    flags = parser.parse_args()
    for name in flags.only:
        PARTS[name](flags)


if __name__ == "__main__":
    main()
