"""Downloads, from a folder that stands in for the Hub."""

import http.server
import shutil
import threading
import time

import anyio
import huggingface_hub
import pytest

import moe_sdk
from moe_sdk._checkpoints.source import choose_gguf
from tests.support import tiny
from tests.support.measures import same_bits
from tests.support.sessions import logits_of

pytestmark = pytest.mark.anyio


@pytest.fixture
def fetched(tmp_path, monkeypatch):
    """Serves `tmp_path` as the repository owner/repo, and lists the files that were asked for."""
    names = []

    def list_files(repository):
        if repository != "owner/repo":
            raise OSError("404 Not Found")
        return [path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.*")]

    def download(repository, name, *, tqdm_class, local_files_only):
        names.append(name)
        tqdm_class(total=10).update(10)
        return tmp_path / name

    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_files)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    return names


async def test_only_the_files_that_the_model_needs_are_fetched(folder, tmp_path, fetched):
    tiny.save(tiny.granite(), tmp_path, max_shard_size="600KB")
    needed = {path.name for path in tmp_path.iterdir()}
    for name in ("pytorch_model.bin", "consolidated.safetensors", "modeling.py"):
        (tmp_path / name).touch()
    reports = []
    logits = await logits_of("owner/repo", [1, 2], on_progress=reports.append)
    assert same_bits(logits, await logits_of(folder, [1, 2]))
    assert set(fetched) == needed
    assert (reports[0].stage, reports[-1].stage) == ("download", "weights")


async def test_a_quantization_picks_every_part_of_its_gguf(tmp_path, fetched):
    (tmp_path / "Q4_K_M").mkdir()
    tiny.save_gguf(tiny.granite(), tmp_path / "Q4_K_M/tiny-Q4_K_M.gguf", split_tensors=12)
    (tmp_path / "tiny-Q8_0.gguf").touch()
    assert (await logits_of("owner/repo:q4_k_m", [1])).shape == (1, tiny.VOCABULARY)
    assert fetched == [f"Q4_K_M/tiny-Q4_K_M-0000{part}-of-00002.gguf" for part in (1, 2)]


@pytest.fixture
def served(tmp_path, fetched, monkeypatch):
    """Serves ranges of the files in `tmp_path/remote` on loopback, and lists the bytes sent."""
    sizes = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self, status, size):
            self.send_response(status)
            for name, value in {"Content-Length": size, "ETag": "a", "X-Repo-Commit": "b"}.items():
                self.send_header(name, value)
            self.end_headers()

        def do_HEAD(self):
            self.answer(200, (tmp_path / "remote" / self.path[1:]).stat().st_size)

        def do_GET(self):
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            content = (tmp_path / "remote" / self.path[1:]).read_bytes()[first : last + 1]
            sizes.append(len(content))
            self.answer(206, len(content))
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    def list_files(_):
        return [path.name for path in (tmp_path / "remote").iterdir()]

    def download(repository, name, **_):
        fetched.append(name)
        return shutil.copy(tmp_path / "remote" / name, tmp_path)

    (tmp_path / "remote").mkdir()
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(huggingface_hub, "hf_hub_url", lambda _, name: f"{address}/{name}")
        monkeypatch.setattr(huggingface_hub, "list_repo_files", list_files)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        huggingface_hub.close_session()  # which has read the proxy's variables
        yield sizes
        server.shutdown()
        huggingface_hub.close_session()


@pytest.mark.parametrize("kind", ["safetensors", "gguf"])
async def test_inspect_leaves_the_weights_on_the_hub(tmp_path, fetched, served, kind):
    reference, remote = tiny.granite(intermediate_size=2048), tmp_path / "remote"
    if kind == "gguf":
        tiny.save_gguf(reference, remote / "model.gguf", split_tensors=12)
    else:
        tiny.save(reference, remote, max_shard_size="20MB")
    plan = await moe_sdk.inspect("owner/repo", memory="1GiB")
    assert plan == await moe_sdk.inspect(remote, memory="1GiB")
    assert not any(name.endswith(kind) for name in fetched)
    assert 0 < sum(served) < plan.expert_bytes / 10


async def test_an_unknown_repository_is_named(fetched):
    with pytest.raises(moe_sdk.ModelFileError, match=r"owner/other: is not a local path.*404"):
        await logits_of("owner/other", [1])


async def test_a_cached_model_loads_without_the_hub(tmp_path, fetched, monkeypatch):
    repository = tmp_path / "cache/models--owner--cached"
    snapshot = tiny.save(tiny.granite(), repository / "snapshots/abc")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("abc")

    def from_cache(repository, name, *, tqdm_class, local_files_only):
        assert local_files_only
        return snapshot / name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", from_cache)
    assert (await logits_of("owner/cached", [1])).shape == (1, tiny.VOCABULARY)


async def test_cancelling_stops_the_transfer(tmp_path, fetched, monkeypatch):
    (tmp_path / "model.gguf").touch()
    ended = threading.Event()

    def endless(repository, name, *, tqdm_class, local_files_only):
        bar = tqdm_class(total=10**12)
        try:
            while True:
                bar.update(1)
                time.sleep(0.001)
        finally:
            ended.set()

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", endless)
    with anyio.CancelScope() as scope:
        await logits_of("owner/repo", [1], on_progress=lambda _: scope.cancel())
    assert ended.wait(10)


NAMES = ["m-BF16.gguf", "m-F16.gguf", "m.Q4_K.gguf", "m-Q4_K_M.gguf", "mmproj-F16.gguf"]


@pytest.mark.parametrize("name", NAMES[:4])
def test_a_quantization_matches_a_whole_tag(name):
    assert choose_gguf("repo", NAMES, name[2:].removesuffix(".gguf")) == name


@pytest.mark.parametrize("tag", [None, "Q2_K"])
def test_an_unclear_choice_lists_the_files(tag):
    with pytest.raises(moe_sdk.ModelFileError, match=r"name one of m-BF16\.gguf, m-F16"):
        choose_gguf("repo", NAMES, tag)
