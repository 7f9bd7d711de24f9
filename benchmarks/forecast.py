"""Compares the decode speed that `moe-sdk inspect` forecasts with what `moe-sdk bench` measures.

    benchmarks/setup_peer.sh
    python -m benchmarks.forecast Q4_K_M random:IQ2_S Q8_0@400MiB

The two take turns, so that a drift in the machine's speed hits both.
"""

import argparse
import statistics
import sys
from pathlib import Path
from typing import Any

from benchmarks.versus_llama_cpp import model_file, output_of


def command(name: str, *options: object) -> Any:
    return output_of(sys.executable, "-m", "moe_sdk", name, "--json", *options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "cases",
        nargs="+",
        help="FORMAT, random:FORMAT or a .gguf; @SIZE reads Experts from disk, into such a cache",
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--decode", type=int, default=64)
    options = parser.parse_args()
    work = ("--prefill", 0, "--decode", options.decode, "--repeats", 1)

    print(f"{'case':<44}{'forecast':>9}{'measured':>10}{'ratio':>7}")
    for label in options.cases:
        name, _, cache = label.partition("@")
        from_disk = ("--experts=on_demand", "--io=direct", f"--expert-cache={cache}")
        forecasts, rates = [], []
        with model_file(name) as file:
            model = ("--config=/dev/null", f"--model={file}", *(from_disk if cache else ()))
            for _ in range(options.rounds):
                forecasts.append(command("inspect", *model)["forecast"]["tokens_per_second"])
                rates.append(command("bench", *model, *work)["decode"]["tokens_per_second"])
        forecast, rate = statistics.median(forecasts), statistics.median(rates)
        print(f"{Path(label).name:<44}{forecast:>9.1f}{rate:>10.1f}{forecast / rate:>7.2f}")


if __name__ == "__main__":
    main()
