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
        async with moe_sdk.load(folder) as model:
            sampling = moe_sdk.Sampling(seed=3, temperature=1.5, top_k=20)
            return await model.session(system="S").generate("Hi", max_tokens=20, sampling=sampling)

    return anyio.run(generate)


OPTIONS = ("--system", "S", "--max-tokens", 20, "--seed", 3, "--temperature", 1.5, "--top-k", 20)


def test_run_prints_the_reply_on_stdout_and_the_rest_on_stderr(folder, expected):
    done = cli("run", "--model", folder, *OPTIONS, "Hi")
    assert (done.returncode, done.stdout.decode()) == (0, expected.text + "\n")
    assert b"Reading weights" in done.stderr
    assert b"seed 3" in done.stderr


def test_run_reads_stdin_and_prints_json(folder, expected):
    done = cli("run", "--model", folder, *OPTIONS, "--json", "-", stdin=b"\xef\xbb\xbfHi")
    result = json.loads(done.stdout)
    assert (result["text"], result["tokens"]) == (expected.text, ids_of(expected))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ngram", "text", "model"])
def test_a_draft_gives_the_same_reply_and_reports_its_acceptance(folder, expected, tmp_path, kind):
    (tmp_path / "expected é.txt").write_text(expected.text, encoding="utf-8-sig")
    draft = {"text": f"text:{tmp_path}/expected é.txt", "model": folder}.get(kind, kind)
    done = cli("run", "--model", folder, *OPTIONS, "--draft", draft, "--draft-length", 4, "Hi")
    assert (done.returncode, done.stdout.decode()) == (0, expected.text + "\n")
    summary = b" ".join(done.stderr.split())
    assert (b"accepted (100%)" if kind == "model" else b"drafted tokens accepted") in summary


@pytest.mark.parametrize(
    ("draft", "status", "cause"), [("head", 1, b"no draft head"), ("text:nowhere", 2, b"nowhere")]
)
def test_a_draft_that_cannot_be_had_says_why(folder, draft, status, cause):
    done = cli("run", "--model", folder, "--draft", draft, "Hi")
    assert (done.returncode, cause in done.stderr) == (status, True)


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (("--model", "no/such/folder"), 1, b"no/such/folder: is missing"),
        (("--memory", "1MiB"), 1, b"needs at least"),
        (("--memory", "plenty"), 2, b"memory must be a size"),
        (("--temperature", -1), 2, b"temperature must be"),
    ],
)
def test_an_error_is_one_line(folder, arguments, status, cause):
    done = cli("run", "--model", folder, *arguments, "Hi")
    assert (done.returncode, done.stdout, done.stderr.count(b"\n")) == (status, b"", 1)
    assert cause in done.stderr


def test_an_interrupt_ends_the_run_without_a_traceback(folder):
    arguments = ["run", "-m", folder, "--isa", "scalar", "--temperature", "0", "--raw", "a" * 8000]
    with subprocess.Popen(
        [*COMMAND, *arguments],
        stderr=subprocess.PIPE,
    ) as process:
        process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert b"Traceback" not in process.communicate(timeout=30)[1]
    assert process.returncode == 130


def test_bench_reports_both_rates(folder):
    done = cli("bench", "--model", folder, "--prefill", 40, "--decode", 8, "--repeats", 3, "--json")
    report = json.loads(done.stdout)
    for name, tokens in (("prefill", 40), ("decode", 8)):
        assert report[name]["tokens"] == tokens
        assert report[name]["tokens_per_second"] == sorted(report[name]["runs"])[1] > 0
