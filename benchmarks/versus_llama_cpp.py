"""Times `moe-sdk bench` and llama-bench in turn, on the same files and threads.

    benchmarks/setup_peer.sh
    python benchmarks/versus_llama_cpp.py Q4_K_M Q4_K_M@4096

Each round runs both engines, so that a drift in the machine's speed hits both. llama.cpp runs
with repacking and flash attention on and off, and its best median counts for each test.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PEER = Path(os.environ.get("MOE_SDK_PEER", "~/.cache/moe-sdk-peer")).expanduser()


@dataclass(frozen=True)
class Case:
    file: Path
    depth: int
    prefill: int
    decode: int
    threads: int


def output_of(*command: object) -> Any:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr}")
    return json.loads(done.stdout)


def time_ours(case: Case, isa: str | None) -> dict[str, Any]:
    report: dict[str, Any] = output_of(
        *(sys.executable, "-m", "moe_sdk", "bench", "--json", "--repeats", 1, "--model", case.file),
        *("--prefill", case.prefill, "--decode", case.decode, "--depth", case.depth),
        *("--threads", case.threads, *(("--isa", isa) if isa else ())),
    )
    return report


def time_peer(case: Case) -> dict[tuple[str, str], float]:
    """Tokens per second, by test and setting."""
    rates = {}
    for repack in (0, 1):
        for row in output_of(
            *(PEER / "bin/llama-bench", "-o", "json", "-r", 1, "-m", case.file),
            *("-p", case.prefill, "-n", case.decode, "-d", case.depth, "-t", case.threads),
            *("--repack", repack, "-fa", "0,1"),
        ):
            test = "prefill" if row["n_prompt"] else "decode"
            rates[test, f"repack {repack}, fa {int(row['flash_attn'])}"] = row["avg_ts"]
    return rates


def compare(case: Case, rounds: int, isa: str | None) -> list[dict[str, Any]]:
    reports = []
    peer: defaultdict[str, defaultdict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(rounds):
        reports.append(time_ours(case, isa))
        for (test, setting), rate in time_peer(case).items():
            peer[test][setting].append(rate)
    results = []
    for test, settings in peer.items():
        ours = [report[test]["tokens_per_second"] for report in reports]
        setting = max(settings, key=lambda name: statistics.median(settings[name]))
        results.append(
            {
                "test": test,
                "isa": reports[0]["plan"]["isa"],
                "moe_sdk": statistics.median(ours),
                "moe_sdk_runs": ours,
                "llama_cpp": statistics.median(settings[setting]),
                "llama_cpp_runs": settings[setting],
                "llama_cpp_setting": setting,
            }
        )
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="+", help="FORMAT or a .gguf, with @DEPTH for decode only")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--prefill", type=int, default=512)
    parser.add_argument("--decode", type=int, default=128)
    parser.add_argument("--isa")
    parser.add_argument("--output", type=Path, help="also write every run here, as JSON")
    options = parser.parse_args()

    results = []
    print(f"{'case':<16}{'test':<9}{'moe-sdk':>9}{'llama.cpp':>11}{'ratio':>7}  its best setting")
    for label in options.cases:
        name, _, depth = label.partition("@")
        file = Path(name) if name.endswith(".gguf") else PEER / f"models/granite-{name}.gguf"
        prefill = 0 if depth else options.prefill
        case = Case(file, int(depth or 0), prefill, options.decode, options.threads)
        for result in compare(case, options.rounds, options.isa):
            results.append({"case": label, **result})
            ours, theirs = result["moe_sdk"], result["llama_cpp"]
            print(
                f"{Path(label).name:<16}{result['test']:<9}{ours:>9.1f}{theirs:>11.1f}"
                f"{ours / theirs:>7.2f}  {result['llama_cpp_setting']}",
                flush=True,
            )
        if options.output:
            options.output.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
