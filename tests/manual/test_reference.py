"""The manual names every public name, member, keyword and option, and no option that is gone."""

import ast
import inspect
import re

import pytest

import moe_sdk
from moe_sdk._cli.chat.commands import COMMANDS as CHAT_COMMANDS
from tests.manual import pages


def words_in_code(*names):
    """Of code spans only: a word of prose or of a sample does not document a name."""
    chosen = [pages.CHECKOUT / "docs" / name for name in names] or pages.PAGES
    spans = (span for page in chosen for span in pages.code_spans(page))
    return {word for span in spans for word in re.findall(r"--[\w-]+|^/\w+|\w+", span)}


def exports():
    """From the source, since the integrations cannot be imported without their extras."""
    for path in sorted(
        [*(pages.CHECKOUT / "moe_sdk").rglob("*.py"), *(pages.CHECKOUT / "adapters").rglob("*.py")]
    ):
        parts = path.relative_to(pages.CHECKOUT).with_suffix("").parts
        parts = [part for part in parts if part != "__init__"]
        if not any(part.startswith("_") for part in parts):
            for node in ast.parse(path.read_text(encoding="utf-8")).body:
                if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
                    yield pytest.param(ast.literal_eval(node.value), id=".".join(parts))


@pytest.mark.parametrize("names", list(exports()))
def test_each_public_name_is_in_the_manual(names):
    assert set(names) - words_in_code() == set()


def parts_of(value):
    """The members of a class, and the keywords of what users call."""
    if inspect.isfunction(value):
        parameters = inspect.signature(value).parameters.values()
        yield from (each.name for each in parameters if each.default is not each.empty)
    elif inspect.isclass(value):
        for name, member in vars(value).items():
            if not name.startswith("_"):
                yield name
            if not name.startswith("_") or (name, value) == ("__init__", moe_sdk.Runtime):
                yield from parts_of(member)


def test_each_member_and_keyword_is_in_the_manual():
    written = words_in_code()
    missing = [
        f"{module.__name__}.{name}: {part}"
        for module in (moe_sdk, moe_sdk.drafting)
        for name in module.__all__
        for part in parts_of(getattr(module, name))
        if part not in written
    ]
    assert missing == []


@pytest.mark.parametrize("page", pages.PAGES, ids=lambda page: page.name)
def test_each_page_opens_with_an_example(page):
    assert min(each.line for each in pages.samples() if each.page == page) <= 10


def test_the_options_in_the_manual_are_those_of_the_program():
    flags = {
        flag
        for command in (pages.PROGRAM, *pages.PROGRAM.commands.values())
        for option in command.params
        for flag in (*option.opts, *option.secondary_opts)
        if flag.startswith("--")
    }
    written = words_in_code("command-line.md", "serving.md")
    written |= {
        word
        for sample in pages.samples("sh")
        for words in pages.commands(sample)
        for word in words
        if words[0] == "moe-sdk"
    }
    assert {word for word in written if word.startswith("--")} == flags


def test_the_chat_commands_in_the_manual_are_those_of_the_program():
    written = {word[1:] for word in words_in_code("command-line.md") if word.startswith("/")}
    assert written == set(CHAT_COMMANDS)
