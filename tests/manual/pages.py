"""The pages of the manual, parsed: their samples, code spans, links and anchors."""

import ast
import functools
import os
import re
import shlex
import textwrap
import tomllib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import typer.main
from markdown_it import MarkdownIt

from moe_sdk._cli import app

CHECKOUT = Path(__file__).parents[2]
PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
PROGRAM = typer.main.get_command(app)
# For a process that starts in another folder.
IMPORT_PATH = os.pathsep.join([str(CHECKOUT), str(CHECKOUT / "adapters")])

# The quick start has one program with this line, and says that short samples run in its place.
_GAP = "# The manual's short samples go here."


@dataclass(frozen=True)
class Sample:
    page: Path
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"


@functools.cache
def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def _inline(page, kind):
    return [each for token in _tokens(page) for each in token.children or () if each.type == kind]


def samples(language=None):
    return [
        Sample(page, token.map[0] + 1, token.info, token.content)
        for page in PAGES
        for token in _tokens(page)
        if token.type in ("fence", "code_block") and language in (None, token.info)
    ]


def code_spans(page):
    return [span.content for span in _inline(page, "code_inline")]


def links(page):
    images = [image.attrs["src"] for image in _inline(page, "image")]
    return [link.attrs["href"] for link in _inline(page, "link_open")] + images


def anchors(page):
    """As GitHub makes them of the headings."""
    tokens, seen = _tokens(page), Counter()
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            words = "".join(each.content for each in tokens[index + 1].children)
            slug = re.sub(r"[^\w -]", "", words.lower()).replace(" ", "-")
            yield f"{slug}-{seen[slug]}" if seen[slug] else slug
            seen[slug] += 1


def _nodes(sample, kind):
    return [node for node in ast.walk(ast.parse(sample.text)) if isinstance(node, kind)]


def imports(sample):
    plain = {alias.name for node in _nodes(sample, ast.Import) for alias in node.names}
    return plain | {node.module for node in _nodes(sample, ast.ImportFrom)}


def uses_ray(sample):
    """Such a sample must run only in `local_cluster`, which keeps Ray to loopback."""
    return re.search(r"\bray\b", sample.text) is not None


def needs_an_extra(sample):
    return any(name.startswith(("moe_sdk.integrations", "openai")) for name in imports(sample))


def _is_whole(sample):
    """It awaits only within functions, and takes none of its names from the quick start."""
    try:
        compile(sample.text, str(sample), "exec")
    except SyntaxError:
        return False
    names = _nodes(sample, ast.Name)
    own = {name.id for name in names if isinstance(name.ctx, ast.Store)} | imports(sample)
    taken = {name.id for name in names} - own
    return not taken & {"anyio", "moe_sdk", "source", "model", "session"}


def program(sample):
    if _is_whole(sample):
        return sample.text
    (frame,) = (each.text for each in samples("python") if _GAP in each.text)
    before, indent, after = re.fullmatch(rf"(.*\n)( +){_GAP}\n(.*)", frame, re.DOTALL).groups()
    return before + textwrap.indent(sample.text, indent) + after


def parsed(arguments):
    """The values that the real command line makes of them, with nothing run."""
    name, *rest = arguments
    return PROGRAM.commands[name].make_context(name, rest).params


def commands(sample):
    """The words of each simple command of a shell sample."""
    for line in sample.text.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        words = []
        for word in [*lexer, ";"]:
            if word not in ("&&", "||", "|", ";"):
                words.append(word)
            elif words:
                yield words
                words = []
