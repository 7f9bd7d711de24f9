"""The installed package at its main job, on any system, in a folder with spaces and accents.

Each test runs it in a process of its own, which cannot see the checkout.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import numpy as np
import pytest

from moe_sdk._cli.common import DEFAULT_MODEL
from tests.manual import pages
from tests.support.hub import hub

__all__ = ["hub"]

pytestmark = pytest.mark.wheel

PYTHON = (sys.executable, "-I", "-W", "error")
COMMAND = (*PYTHON, "-m", "moe_sdk")
MODEL = "modèles à moi/日本"
REPLY = ("--temperature=0", "--max-tokens=24")
PROMPT = "Où est le café?"


@pytest.fixture(autouse=True)
def home(folder, tmp_path, monkeypatch):
    here = tmp_path / "Zoë's files"
    shutil.copytree(folder, here / MODEL)
    monkeypatch.chdir(here)
    monkeypatch.setenv("XDG_DATA_HOME", str(here / "données"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return here


def run(*command, stdin=""):
    done = subprocess.run(command, input=stdin.encode(), capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return done.stdout.decode(errors="replace")


def program(text, *arguments):
    Path("program.py").write_text(text, encoding="utf-8")
    return run(*PYTHON, "-X", "utf8", "program.py", *arguments)


def reply(*options):
    return json.loads(run(*COMMAND, "run", "-m", MODEL, "--json", *REPLY, *options, PROMPT))


@pytest.fixture(scope="module")
def expected(folder):
    return json.loads(run(*COMMAND, "run", "-m", str(folder), "--json", *REPLY, PROMPT))


def test_it_is_installed_with_vulkan_and_kernels_for_this_cpu():
    place, has_vulkan = program(
        "import moe_sdk, _moe_sdk_native as core\n"
        "print(moe_sdk.__file__, core.lib.moe_has_vulkan(), sep='\\n')"
    ).splitlines()
    assert Path(place).is_relative_to(sys.prefix)
    assert has_vulkan == "1"
    plan = json.loads(run(*COMMAND, "inspect", "-m", MODEL, "--json"))
    needs = {"avx2": "AVX2", "avx512": "AVX512VNNI", "avx512vbmi": "AVX512_ICL", "neon": "ASIMDDP"}
    features = np._core._multiarray_umath.__cpu_features__
    wanted = {name for name, feature in needs.items() if features.get(feature)}
    assert wanted | {"scalar"} <= set(plan["hardware"]["instruction_sets"])


def test_the_readmes_example(home):
    shutil.copytree(MODEL, DEFAULT_MODEL)  # a path wins over a Hub id
    (sample,) = (each for each in pages.samples("python") if each.page.name == "README.md")
    assert program(sample.text)


@pytest.mark.parametrize("io", ["direct", "buffered", "mmap"])
def test_experts_from_disk_give_the_same_reply(expected, io):
    options = ("--experts=on_demand", "--expert-cache=256KiB", f"--io={io}")
    assert len(set(expected["tokens"])) > 3
    assert reply(*options)["tokens"] == expected["tokens"]


def test_a_sidecar_and_a_prefix_cache_give_the_same_reply(expected):
    assert Path(run(*COMMAND, "pack", "-m", MODEL).strip()).is_file()
    for _ in range(2):
        assert reply("--sidecar=lossless", "--prefix-cache=déjà vu")["tokens"] == expected["tokens"]
    assert len([*Path("déjà vu").rglob("*")]) > 3


def test_a_model_is_pulled_run_listed_and_removed(expected, hub, home, monkeypatch):
    shutil.copytree(MODEL, hub.folder, dirs_exist_ok=True)
    for name in [name for name in os.environ if name.startswith("HF_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HF_HOME", str(home / "téléchargés"))
    # Few Windows users may make links. Wine says that it has, and makes none.
    monkeypatch.setenv("HF_HUB_DISABLE_SYMLINKS", "1")
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
    assert Path(run(*COMMAND, "pull", "owner/repo").strip(), "model.safetensors").exists()
    assert reply("--model=owner/repo")["tokens"] == expected["tokens"]
    assert "owner/repo" in run(*COMMAND, "list")
    run(*COMMAND, "rm", "owner/repo", stdin="y\r\n")
    assert not [*home.glob("téléchargés/**/*.safetensors")]


SAVING = f"""
import os, sys, anyio, moe_sdk

async def main():
    async with moe_sdk.load({MODEL!r}) as model:
        if os.path.exists("ma séance"):
            session = await model.restore("ma séance")
        else:
            session = model.session(sampling=moe_sdk.Sampling(temperature=0))
            session.add("user", {PROMPT!r})
        await session.generate(max_tokens=12)
        await session.save("ma séance")
        print([each.id for each in session.reply.tokens], session.stats().evaluated_tokens, sep=";")

anyio.run(main, backend=sys.argv[1])
"""


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_reply_is_saved_and_resumed_in_another_process(expected, backend):
    program(SAVING, backend)
    tokens, evaluated = map(json.loads, program(SAVING, backend).split(";"))
    assert tokens == expected["tokens"]
    assert evaluated <= 1


def messages(name):
    file = Path("données/moe-sdk/conversations", name, "transcript.json")
    return [message["content"] for message in json.loads(file.read_bytes())["messages"]]


def test_a_chat_is_saved_opened_again_and_deleted(expected):
    chat = (*COMMAND, "chat", "-m", MODEL, *REPLY)
    run(*chat, "été 1", stdin=f"{PROMPT}\r\n")
    run(*chat, "été 1", stdin="Et ça?\n/edit Et puis?\n")
    assert messages("été 1")[:3] == [PROMPT, expected["text"], "Et puis?"]
    assert "été 1" in run(*chat, "--list")
    run(*chat, "--delete", "été 1")
    assert "été 1" not in run(*chat, "--list")


@pytest.fixture
def started():
    made = []

    def start(*command):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        made.append(subprocess.Popen(command, **pipes))
        return made[-1]

    yield start
    for process in made:
        process.kill()
        process.communicate()


# Windows sends a signal only to a process with a console, and then on a thread of its own.
SIGNALLED_ON_CUE = """
import os, runpy, signal, sys, threading, time

def signal_on_cue(number):
    while not os.path.exists("cue"):
        time.sleep(0.05)
    signal.raise_signal(number)

threading.Thread(target=signal_on_cue, args=[int(sys.argv.pop())], daemon=True).start()
runpy.run_module("moe_sdk", run_name="__main__")
"""


@pytest.mark.parametrize("name", ["SIGINT", "SIGBREAK" if os.name == "nt" else "SIGHUP"])
def test_a_chat_that_a_signal_ends_saves_its_state(started, name):
    number = int(getattr(signal, name))
    chat = started(*PYTHON, "-c", SIGNALLED_ON_CUE, "chat", "-m", MODEL, *REPLY, "n", str(number))
    chat.stdin.write(b"Hello\n/context\n")
    chat.stdin.flush()
    assert any(re.search(rb"context .*%", line) for line in chat.stdout)
    Path("cue").touch()
    assert chat.wait() == 128 + number
    assert Path("données/moe-sdk/conversations/n/state.safetensors").exists()


def test_the_server_streams_the_same_reply(started, expected):
    server = started(*COMMAND, "serve", "-m", MODEL, "--port=0")
    found = (re.search(rb"Serving at (\S+)", line) for line in server.stderr)
    address = next(filter(None, found))[1].decode()
    body = {"messages": [{"role": "user", "content": PROMPT}], "stream": True}
    request = urllib.request.Request(
        f"{address}/chat/completions",
        json.dumps(body | {"temperature": 0, "max_tokens": 24}).encode(),
        {"Content-Type": "application/json"},
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        chunks = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
    text = "".join(each["choices"][0]["delta"].get("content") or "" for each in chunks)
    assert text.startswith(expected["text"])
