"""Each Python sample of the manual runs as it is written. test_ray_sample.py has the one left."""

import gc
import runpy

import pytest

from tests.manual import pages
from tests.support.commands import COMMAND

SAMPLES = [each for each in pages.samples("python") if not pages.uses_ray(each)]
CLIENTS = [each for each in SAMPLES if "openai" in pages.imports(each)]


def run(sample, folder):
    (folder / "sample.py").write_text(pages.program(sample), encoding="utf-8")
    runpy.run_path(str(folder / "sample.py"), run_name="__main__")


def test_each_sample_is_in_a_language_that_is_checked():
    known = ("python", "sh", "toml", "text")
    assert [str(each) for each in pages.samples() if each.language not in known] == []


@pytest.mark.parametrize(
    "sample",
    [
        pytest.param(each, marks=[pytest.mark.integrations] * pages.needs_an_extra(each))
        for each in SAMPLES
        if each not in CLIENTS
    ],
    ids=str,
)
def test_it_runs(sample, workspace, capsys):
    run(sample, workspace)
    if pages.needs_an_extra(sample):
        gc.collect()  # which frees a model that a framework's object has loaded
    out, err = capsys.readouterr()
    assert (bool(out), err) == ("print(" in sample.text, "")


@pytest.mark.integrations
@pytest.mark.parametrize("sample", CLIENTS, ids=str)
def test_a_client_gets_a_reply_from_the_server_that_its_page_starts(
    sample, workspace, capsys, monkeypatch
):
    import openai

    from tests.integrations.servers import started

    (arguments,) = (
        words[1:]
        for each in pages.samples("sh")
        for words in pages.commands(each)
        if each.page == sample.page and words[:2] == ["moe-sdk", "serve"]
    )
    defaults = pages.parsed(arguments)
    client = openai.OpenAI

    # The usual port may be somebody else's, so both sides move to a free one.
    def moved(*, base_url, **keywords):
        assert base_url == f"http://{defaults['host']}:{defaults['port']}/v1"
        return client(base_url=str(http.base_url.join("/v1")), http_client=direct, **keywords)

    monkeypatch.setattr(openai, "OpenAI", moved)
    with (
        started(*COMMAND, *arguments, "--port", 0, PYTHONPATH=pages.IMPORT_PATH) as (_, http),
        openai.DefaultHttpxClient(trust_env=False) as direct,
    ):
        run(sample, workspace)
    assert capsys.readouterr().out
