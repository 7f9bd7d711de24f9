import dataclasses
import json
import shutil
import tomllib

import pytest

from moe_sdk._cli import bench
from moe_sdk._cli.common import ChatOptions, ModelOptions
from moe_sdk._cli.config import CHECKS, Config


@pytest.fixture
def plan(command):
    def inspect(*arguments):
        done = command("inspect", "--json", *arguments)
        assert done.status == 0, done.err
        return json.loads(done.out)

    return inspect


def test_every_option_can_be_set():
    fields = (*dataclasses.fields(ModelOptions), *dataclasses.fields(ChatOptions))
    assert {field.name for field in fields} - {"config"} == set(CHECKS)


@pytest.mark.parametrize(
    ("typed", "size_bytes"), [("8G", 8 << 30), ("8 gb", 8 * 10**9), ("1.5GiB", 3 << 29)]
)
def test_a_size_is_read_as_people_type_it(plan, config_file, folder, typed, size_bytes):
    budget_bytes = plan("--model", folder, "--memory", size_bytes)["budget_bytes"]
    assert plan("--model", folder, "--memory", typed)["budget_bytes"] == budget_bytes
    config_file.write_text(f"memory = '{typed}'")
    assert plan("--model", folder)["budget_bytes"] == budget_bytes


def test_a_section_beats_the_general_keys_and_a_flag_beats_both(plan, config_file, folder):
    config_file.write_text(
        f"model = '{folder}'\nthreads = 3\ncontext-length = 99\nkv_dtype = 'bf16'\n"
        f"[models.'{folder}']\nkv_dtype = 'f32'\n[models.'some/other']\nthreads = 5\n"
    )
    found = plan()
    assert (found["threads"], found["context_length"], found["kv_dtype"]) == (3, 99, "f32")
    assert plan("--kv-dtype", "f16")["kv_dtype"] == "f16"  # which is also the default


def test_a_flag_overrules_the_keys_that_cannot_go_with_it(plan, command, config_file, folder):
    config_file.write_text("expert_cache = '4MiB'\nbackend = 'auto'\ndevices = [0]\nsystem = 'S'")
    flags = ("-m", folder, "--experts", "eager", "--backend", "cpu")
    assert plan(*flags)["experts"] == "eager"
    assert command("run", *flags, "--raw", "--max-tokens", 1, "Hi").status == 0


def test_run_takes_its_sampling_from_the_file(command, config_file, folder):
    arguments = ("run", "-m", folder, "--json", "Hi")
    by_flags = command(*arguments, "--seed", 4, "--temperature", 2, "--max-tokens", 6)
    config_file.write_bytes(b"\xef\xbb\xbfseed = 4\r\ntemperature = 2\r\nmax_tokens = 6\r\n")
    assert json.loads(command(*arguments).out)["tokens"] == json.loads(by_flags.out)["tokens"]


def test_the_flag_and_the_variable_choose_another_file(plan, tmp_path, folder, monkeypatch):
    for threads in (3, 5):
        (tmp_path / f"{threads}.toml").write_text(f"threads = {threads}")
    monkeypatch.setenv("MOE_SDK_CONFIG", str(tmp_path / "3.toml"))
    assert plan("-m", folder)["threads"] == 3
    assert plan("-m", folder, "--config", tmp_path / "5.toml")["threads"] == 5


def test_a_chosen_file_must_exist(command, folder):
    done = command("inspect", "-m", folder, "--config", "nowhere.toml")
    assert (done.status, "nowhere.toml: cannot be read" in done.err) == (2, True)


@pytest.mark.parametrize("spelling", ["m", "./m/", "~/m", "link", "m/../m", "m/config.json"])
def test_a_path_matches_however_it_is_spelled(spelling, config_file, tmp_path, monkeypatch):
    (tmp_path / "m").mkdir()
    (tmp_path / "link").symlink_to("m")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    config_file.write_text("[models.'../../m']\nthreads = 3\n[models.'Owner/Repo']\nthreads = 4")
    config = Config.read(None)
    assert config.settings_of(spelling) == {"threads": 3}
    assert config.settings_of("owner/repo") == {"threads": 4}
    assert config.settings_of("owner/repo:Q8_0") == {}


def test_a_relative_path_starts_at_the_file(plan, command, config_file, folder, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    copy = shutil.copytree(folder, config_file.parent / "mine")
    config_file.write_text("model = 'mine'")
    assert plan()["family"]
    assert command("pack").out.startswith(str(copy))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"thread = 2", "'thread' is not a setting; did you mean threads?"),
        (b"threads = '2'", "threads must be an integer"),
        (b"threads = true", "threads must be an integer"),
        (b"memory = 'lots'", "memory must be a size"),
        (b"stream = 'no'", "stream must be true or false"),
        (b"stop = [1]", "stop must be a string"),
        (b"top_k = 1\ntop-k = 2", "top_k is set twice"),
        (b"[models.'a/b']\ntop_p = 2", '[models."a/b"]: top_p must be from'),
        (b"[models.'a/b']\nio = 'fast'", "io must be one of"),
        (b"[models.'a/b']\nmodel = 'c/d'", "model must come before the first section"),
        (b"[models.a/b]", "with the quotes"),
        (b"[models.x.gguf]\nthreads = 2", "with the quotes"),
        (b"[models]\nthreads = 2", "with the quotes"),
        (b"[defaults]\nthreads = 2", "'defaults' is not a known section"),
        (b"\nio = direct", "line 2"),
        (b'model = "C:\\Users"', "single quotes"),
        ("threads = 2".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_mistake_names_the_file_and_the_key(command, config_file, folder, content, cause):
    config_file.write_bytes(content)
    done = command("inspect", "-m", folder)
    assert (done.status, done.err.count("\n")) == (2, 1)
    assert done.err.startswith(f"error: {config_file}:")
    assert cause in done.err


@pytest.mark.parametrize(
    "text",
    [
        "",
        "# Mine\nseed = 1  # lucky",
        "[models.'a/b']  # Mine\nthreads = 9  # lucky\nseed = 1\n\n[models.'c/d']\nthreads = 7\n",
        "seed = 1 # Mine\n[models.'c/d']\nthreads = 7 # lucky",
        "models = { 'c/d' = { threads = 7 } } # Mine\n",
        "models.'a/b'.seed = 1 # Mine\nmodels.'c/d'.threads = 7\n",
        "models.'c/d'.threads = 7 # Mine\nseed = 1\n",
    ],
)
def test_storing_keeps_comments_and_other_keys(config_file, text):
    config_file.write_text(text)
    Config.read(None).store("a/b", {"threads": 2, "io": "direct"})
    expected = tomllib.loads(text)
    expected.setdefault("models", {}).setdefault("a/b", {}).update(threads=2, io="direct")
    written = config_file.read_text()
    assert tomllib.loads(written) == expected
    assert all(written.count(comment) == text.count(comment) for comment in ("# Mine", "# lucky"))


def test_storing_keeps_a_link_and_the_line_ends(config_file, tmp_path):
    (tmp_path / "dotfile").write_bytes(b"\xef\xbb\xbfseed = 1\r\n")
    config_file.symlink_to(tmp_path / "dotfile")
    Config.read(None).store("a/b", {"threads": 2})
    expected = b'\xef\xbb\xbfseed = 1\r\n\r\n[models."a/b"]\r\nthreads = 2\r\n'
    assert (tmp_path / "dotfile").read_bytes() == expected


QUICK = ("--tune", "--prefill", 8, "--decode", 2, "--repeats", 1, "--json")


@pytest.mark.slow
def test_tuning_writes_what_later_commands_use(command, plan, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder.parent)
    config = ("--config", tmp_path / "new/config.toml")
    report = json.loads(command("bench", "-m", folder.name, *config, *QUICK).out)
    assert [trial["threads"] for trial in report["trials"]] == bench.thread_counts()
    assert tomllib.loads(config[1].read_text()) == {"models": {str(folder): report["best"]}}
    assert report["best"] == {"threads": plan("-m", folder, *config)["threads"]}


@pytest.mark.parametrize(
    ("flags", "best"),
    [
        ((), {"threads": 2, "io": "buffered"}),
        (("--threads", 4), {"io": "buffered"}),
        (("--io", "mmap"), {"threads": 2}),
    ],
)
def test_tuning_chooses_the_fastest_of_what_flags_leave_open(
    command, config_file, folder, monkeypatch, flags, best
):
    async def measure(options, work, seed):
        found = await bench.moe_sdk.inspect(options.model, **options.keywords())
        rate = {4: 10, 2: 20, 1: 5}[found.threads] * {"direct": 1, "buffered": 2, "mmap": 9}[
            found.io
        ]
        return found, {"decode": {"tokens": 2, "tokens_per_second": rate}}

    monkeypatch.setattr(bench, "measure", measure)
    monkeypatch.setattr(bench.gc, "collect", lambda: 0)
    monkeypatch.setattr(bench, "thread_counts", lambda: [4, 2, 1])
    config_file.write_text("threads = 1\nio = 'mmap'\nexperts = 'on_demand'")
    assert json.loads(command("bench", "-m", folder, *QUICK, *flags).out)["best"] == best


@pytest.mark.slow
def test_tuning_measures_the_io_modes_of_a_model_read_on_demand(command, folder):
    done = command("bench", "-m", folder, *QUICK, "--experts", "on_demand", "--threads", 1)
    report = json.loads(done.out)
    modes = [trial["io"] for trial in report["trials"]]
    assert modes in (["direct", "buffered"], ["buffered"])
    assert report["best"]["io"] in modes
