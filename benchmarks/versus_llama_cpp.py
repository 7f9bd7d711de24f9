"""Times `moe-sdk bench` and llama-bench in turn, on the same files and threads.

    benchmarks/setup_peer.sh
    python -m benchmarks.versus_llama_cpp Q4_K_M Q4_K_M@4096 random:IQ2_S

Each round runs both engines and reads memory, so that a drift in the machine's speed hits all
three. llama.cpp runs with repacking and flash attention on and off, and its best median counts
for each test.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import random_model

CHECKOUT = Path(__file__).parents[1]
BUILD = CHECKOUT / "build/benchmarks"
PEER = Path(os.environ.get("MOE_SDK_PEER", "~/.cache/moe-sdk-peer")).expanduser()


@dataclass(frozen=True)
class Case:
    file: Path
    depth: int
    prefill: int
    decode: int
    threads: int
    kv_dtype: str = "f16"
    flash_attention: str = "0,1"
    repack: str = "0,1"
    repeats: int = 1


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr}")
    return done.stdout


def output_of(*command: object) -> Any:
    return json.loads(run(*command))


@contextmanager
def model_file(name: str) -> Iterator[Path]:
    if name.startswith("random:"):
        with tempfile.TemporaryDirectory(dir=PEER) as folder:
            file = Path(folder, "model.gguf")
            random_model.write(PEER / "models/granite-Q4_K_M.gguf", name.split(":")[1], file)
            yield file
    else:
        yield (
            Path(name)
            if name.endswith(".gguf") or "/" in name
            else PEER / f"models/granite-{name}.gguf"
        )


def bytes_per_token(plan: dict[str, Any], case: Case) -> float:
    """What decoding must read. The embedding counts whole, as it should when it is the head."""
    share = plan["experts_per_token"] / max(1, plan["experts_per_layer"])
    state = plan["state_bytes_per_token"] * (case.depth + case.decode / 2)
    return float(plan["dense_bytes"] + share * plan["expert_bytes"] + state)


def time_ours(case: Case, isa: str | None) -> dict[str, Any]:
    report: dict[str, Any] = output_of(
        *(sys.executable, "-m", "moe_sdk", "bench", "--json", "--model", case.file),
        *("--config", "/dev/null", "--kv-dtype", case.kv_dtype, "--repeats", case.repeats),
        *("--prefill", case.prefill, "--decode", case.decode, "--depth", case.depth),
        *("--threads", case.threads, *(("--isa", isa) if isa else ())),
    )
    return report


def time_peer(case: Case) -> dict[tuple[str, str], float]:
    """Tokens per second, by test and setting."""
    rates = {}
    for repack in case.repack.split(","):
        for row in output_of(
            *(PEER / "bin/llama-bench", "-o", "json", "-r", case.repeats, "-m", case.file),
            *("-p", case.prefill, "-n", case.decode, "-d", case.depth, "-t", case.threads),
            *("--repack", repack, "-fa", case.flash_attention),
        ):
            test = "prefill" if row["n_prompt"] else "decode"
            rates[test, f"repack {repack}, fa {int(row['flash_attn'])}"] = statistics.median(
                row["samples_ts"]
            )
    return rates


def compare(case: Case, rounds: int, isa: str | None) -> list[dict[str, Any]]:
    reports, bandwidths = [], []
    peer: defaultdict[str, defaultdict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(rounds):
        bandwidths.append(output_of(BUILD / "benchmarks/native/bench_bandwidth", case.threads))
        reports.append(time_ours(case, isa))
        for (test, setting), rate in time_peer(case).items():
            peer[test][setting].append(rate)
    results, bandwidth = [], statistics.median(bandwidths)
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
                "bandwidth": bandwidth,
                "limit": bandwidth / bytes_per_token(reports[0]["plan"], case),
            }
        )
    return results


def line_of(result: dict[str, Any]) -> str:
    ours, theirs = result["moe_sdk"], result["llama_cpp"]
    line = (
        f"{result['case']:<36}{result['test']:<8}{ours:>9.1f}{theirs:>11.1f}{ours / theirs:>7.2f}"
        f"  {result['llama_cpp_setting']:<18}"
    )
    if result["test"] == "decode":
        line += f"{ours / result['limit']:.0%} of {result['bandwidth'] / 1e9:.1f} GB/s"
    return line


def build_bandwidth_probe() -> None:
    run("cmake", "-S", CHECKOUT, "-B", BUILD)
    run("cmake", "--build", BUILD, "--target", "bench_bandwidth", "--parallel", os.cpu_count())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="+", help="FORMAT, random:FORMAT or a .gguf; @DEPTH decodes")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--prefill", type=int, help="by default 512, and at a depth 0")
    parser.add_argument("--decode", type=int, default=128)
    parser.add_argument("--isa")
    parser.add_argument(
        "--kv-dtype", default="f16", help="moe-sdk's; llama.cpp is fastest with f16"
    )
    parser.add_argument(
        "--repeats", type=int, default=1, help="timings for each filling of a depth"
    )
    parser.add_argument("--flash-attention", default="0,1", help="llama.cpp's settings to try")
    parser.add_argument("--repack", default="0,1", help="the same")
    parser.add_argument("--output", type=Path, help="also write every run here, as JSON")
    options = parser.parse_args()

    build_bandwidth_probe()
    results = []
    print(f"{'case':<36}test      moe-sdk  llama.cpp  ratio  its best setting  share of memory")
    for label in options.cases:
        name, _, depth = label.partition("@")
        prefill = (0 if depth else 512) if options.prefill is None else options.prefill
        with model_file(name) as file:
            case = Case(
                file,
                int(depth or 0),
                prefill,
                options.decode,
                options.threads,
                options.kv_dtype,
                options.flash_attention,
                options.repack,
                options.repeats,
            )
            for result in compare(case, options.rounds, options.isa):
                results.append({"case": Path(label).name, **result})
                print(line_of(results[-1]), flush=True)
        if options.output:
            options.output.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
