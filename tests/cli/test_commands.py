import json
import signal
import subprocess

import anyio
import pytest

import moe_sdk
from tests.support.commands import COMMAND, cli
from tests.support.sessions import ids_of


@pytest.fixture(scope="module")
def expected(folder):
    async def generate():
        async with moe_sdk.load(folder, threads=1) as model:
            sampling = moe_sdk.Sampling(seed=3, temperature=1.5, top_k=20)
            return await model.session(system="S").generate("Hi", max_tokens=20, sampling=sampling)

    return anyio.run(generate)


OPTIONS = ("--system", "S", "--max-tokens", 20, "--seed", 3, "--temperature", 1.5, "--top-k", 20)
OPTIONS += ("--threads", 1)


def test_run_prints_the_reply_on_stdout_and_the_rest_on_stderr(folder, expected):
    done = cli("run", "--model", folder, *OPTIONS, "Hi")
    assert (done.returncode, done.stdout.decode()) == (0, expected.text + "\n")
    assert b"Reading weights" in done.stderr
    assert b"seed 3" in done.stderr


def test_run_reads_stdin_and_prints_json(command, folder, expected):
    done = command("run", "--model", folder, *OPTIONS, "--json", "-", stdin=b"\xef\xbb\xbfHi")
    result = json.loads(done.out)
    assert (result["text"], result["tokens"]) == (expected.text, ids_of(expected))


@pytest.mark.parametrize("kind", ["ngram", "text", "model"])
def test_a_draft_gives_the_same_reply_and_reports_its_acceptance(
    command, folder, expected, tmp_path, kind
):
    (tmp_path / "expected é.txt").write_text(expected.text, encoding="utf-8-sig")
    draft = {"text": f"text:{tmp_path}/expected é.txt", "model": folder}.get(kind, kind)
    done = command("run", "--model", folder, *OPTIONS, "--draft", draft, "--draft-length", 4, "Hi")
    assert (done.status, done.out) == (0, expected.text + "\n")
    assert ("accepted (100%)" if kind == "model" else "drafted tokens accepted") in done.err


@pytest.mark.parametrize(
    ("draft", "status", "cause"), [("head", 1, "no draft head"), ("text:nowhere", 2, "nowhere")]
)
def test_a_draft_that_cannot_be_had_says_why(command, folder, draft, status, cause):
    done = command("run", "--model", folder, "--draft", draft, "Hi")
    assert (done.status, cause in done.err) == (status, True)


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (("--model", "no/such/folder"), 1, "no/such/folder: is missing"),
        (("--memory", "plenty"), 2, "memory must be a size"),
        (("--temperature", -1), 2, "temperature must be"),
    ],
)
def test_an_error_is_one_line(command, folder, arguments, status, cause):
    done = command("run", "--model", folder, *arguments, "Hi")
    assert (done.status, done.out, done.err.count("\n")) == (status, "", 1)
    assert cause in done.err


def test_a_process_whose_load_fails_writes_nothing_but_the_error(folder):
    done = cli("run", "--model", folder, "--memory", "1MiB", "Hi")
    assert (done.returncode, done.stdout, done.stderr.count(b"\n")) == (1, b"", 1)
    assert b"needs at least" in done.stderr


def test_an_interrupt_ends_the_run_without_a_traceback(folder):
    arguments = ["run", "-m", folder, "--isa", "scalar", "--temperature", "0", "--raw", "a" * 8000]
    with subprocess.Popen(
        [*COMMAND, *arguments],
        stderr=subprocess.PIPE,
    ) as process:
        process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert b"Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == 130


def test_bench_reports_both_rates(command, folder):
    sizes = ("--prefill", 40, "--decode", 8, "--repeats", 3)
    report = json.loads(command("bench", "--model", folder, "--threads", 1, *sizes, "--json").out)
    for name, tokens in (("prefill", 40), ("decode", 8)):
        assert report[name]["tokens"] == tokens
        assert report[name]["tokens_per_second"] == sorted(report[name]["runs"])[1] > 0
