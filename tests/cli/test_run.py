import json
import re
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

from moe_sdk import Tokenizer
from tests.support import heads
from tests.support.commands import COMMAND, cli

THOUGHTFUL = "<think>\nhm\x1b[2J\n</think>\n\nIt is 4."


@pytest.fixture
def run(command, agent_folder):
    return lambda *flags: command("run", "-m", agent_folder, "--threads", 1, *flags, "2 + 2?")


@pytest.mark.parametrize("flags", [(), ("--no-stream",)])
def test_reasoning_goes_to_stderr_with_no_control_characters(run, say, flags):
    say(THOUGHTFUL)
    done = run(*flags)
    assert (done.status, done.out) == (0, "It is 4.\n")
    assert "hm␛[2J\n" in done.err


def test_reasoning_is_in_the_json_unless_it_is_hidden(run, say):
    say(THOUGHTFUL)
    assert json.loads(run("--json").out)["reasoning"] == "hm\x1b[2J"
    assert json.loads(run("--json", "--hide-reasoning").out)["reasoning"] == ""
    assert "hm␛" not in run("--hide-reasoning").err


def test_switching_reasoning_off_changes_the_prompt(run, say):
    say("4")
    reports = [json.loads(run("--json", "--reasoning", level).out) for level in ("on", "off")]
    assert reports[0]["stats"]["evaluated_tokens"] < reports[1]["stats"]["evaluated_tokens"]


def test_the_answer_obeys_a_schema_or_a_pattern(run, tmp_path):
    schema = {
        "type": "object",
        "properties": {"sum": {"enum": [3, 4, "größer"]}},
        "required": ["sum"],
        "additionalProperties": False,
    }
    (tmp_path / "s.json").write_text(json.dumps(schema, ensure_ascii=False), encoding="utf-8-sig")
    flags = ("--reasoning", "off", "--seed", 1)
    jsonschema.validate(json.loads(run(*flags, "--json-schema", tmp_path / "s.json").out), schema)
    assert re.fullmatch(r"[a-c]{3}-\d\n", run(*flags, "--regex", "[a-c]{3}-[0-9]").out)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "s.json: cannot be read"),
        ("{'type': 1}", "s.json: is not valid JSON"),
        ('"a+"', "s.json: must hold a JSON schema"),
        ('{"type": "nothing"}', "nothing"),
    ],
)
def test_a_bad_schema_is_refused(run, tmp_path, content, cause):
    if content is not None:
        (tmp_path / "s.json").write_text(content)
    done = run("--json-schema", tmp_path / "s.json")
    assert (done.status, done.out, cause in done.err) == (2, "", True)


@pytest.mark.slow
def test_a_pipe_gets_utf_8_whatever_the_locale(agent_folder, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    done = cli("run", "-m", agent_folder, "--reasoning", "off", "--regex", "ü", "Hi")
    assert done.stdout == "ü\n".encode()


@pytest.mark.slow
def test_other_commands_do_not_import_what_only_chat_and_tuning_need():
    program = "import sys, moe_sdk._cli; assert not {'prompt_toolkit', 'tomlkit'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [(["Sum up"], "notes\n\nSum up"), ([], "notes\n"), (["--raw", "and"], "notes\nand")],
)
def test_piped_text_is_part_of_the_prompt(command, agent_folder, monkeypatch, arguments, expected):
    texts = []
    monkeypatch.setattr(
        Tokenizer, "_refuse_if_far_too_long", lambda _, text, __: texts.append(text)
    )
    done = command("run", "-m", agent_folder, "--max-tokens", 1, *arguments, stdin=b"notes\r\n")
    assert (done.status, expected in texts[0]) == (0, True)


def test_a_near_miss_of_a_stop_string_is_not_lost_at_the_limit(run, say):
    say("Answer: 42 or so")
    assert run("--stop", ": 42!", "--max-tokens", 10).out == "Answer: 42\n"


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("arguments", [("run", "--max-tokens", "2", "Hi"), ("inspect",)])
def test_a_full_disk_under_stdout_gives_one_line(folder, arguments):
    with Path("/dev/full").open("wb") as full:
        done = subprocess.run(
            [*COMMAND, *arguments, "-m", folder], input=b"", stdout=full, stderr=subprocess.PIPE
        )
    assert (done.returncode, b"Traceback" in done.stderr) == (1, False)
    assert done.stderr.endswith(b"error: the output cannot be written: No space left on device\n")


def test_a_head_drafts_unless_told_not_to(command, tmp_path):
    heads.save_with_mtp("glm4_moe", tmp_path / "model")
    flags = ("run", "-m", tmp_path / "model", "--json", "--seed", 1, "--max-tokens", 40, "Hi")
    drafted, plain = (json.loads(command(*flags, *more).out) for more in ((), ("--draft", "none")))
    assert drafted["text"] == plain["text"]
    assert 0 == plain["stats"]["drafted_tokens"] < drafted["stats"]["drafted_tokens"]
