"""Draws the README's chart from the output of versus_llama_cpp.py.

python -m benchmarks.chart docs/decode.svg RESULTS.json...
"""

import json
import sys
from pathlib import Path

from matplotlib import rc_context, ticker
from matplotlib.figure import Figure

ENGINES = {"moe_sdk": ("moe-sdk", "#1f6fb2", -0.19), "llama_cpp": ("llama.cpp", "#9a9a9a", 0.19)}


def main(target: str, *sources: str) -> None:
    results = [row for source in sources for row in json.loads(Path(source).read_text())]
    rows = [row for row in results if row["test"] == "decode"]
    figure = Figure(figsize=(7.5, 1.2 + 0.5 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for key, (name, colour, shift) in ENGINES.items():
        places = [index + shift for index in range(len(rows))]
        shares = [row[key] / row["limit"] for row in rows]
        bars = axes.barh(places, shares, 0.36, color=colour, label=name)
        axes.bar_label(bars, [f"{row[key]:.0f} tokens/s" for row in rows], padding=3, fontsize=8)
    axes.axvline(1, color="black", linestyle=":", linewidth=1)
    axes.set_yticks(range(len(rows)), [row["case"].replace("@", "\nat depth ") for row in rows])
    axes.invert_yaxis()
    axes.set_xlim(0, 1.15)
    axes.xaxis.set_major_formatter(ticker.PercentFormatter(1))
    axes.set_xlabel("Decode, as a share of the memory bandwidth measured in the same run")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "moe-sdk"}):
        figure.savefig(target, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
