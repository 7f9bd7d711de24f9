"""Whatever the manual points to in the checkout is there."""

import re
from urllib.parse import unquote, urlsplit

import pytest

from tests.manual import pages

each_page = pytest.mark.parametrize("page", pages.PAGES, ids=lambda page: page.name)


def target_of(page, link):
    path = unquote(urlsplit(link).path)
    return (page.parent / path).resolve() if path else page


def resolves(page, link):
    target, anchor = target_of(page, link), urlsplit(link).fragment
    return target.exists() and (not anchor or anchor in pages.anchors(target))


@each_page
def test_each_relative_link_and_anchor_resolves(page):
    relative = [link for link in pages.links(page) if not urlsplit(link).scheme]
    assert [link for link in relative if not resolves(page, link)] == []


@each_page
def test_each_file_that_is_named_exists(page):
    in_checkout = re.compile(r"(\.ci|adapters|benchmarks|csrc|examples|moe_sdk|tests)/[\w./]*")
    names = [span.split()[0] for span in pages.code_spans(page) if span.strip()]
    paths = filter(in_checkout.fullmatch, names)
    assert [path for path in paths if not (pages.CHECKOUT / path).exists()] == []


def test_the_readme_leads_to_every_page_and_the_quick_start_to_every_example():
    for page, wanted in (("README.md", "docs/*.md"), ("docs/quick-start.md", "examples/*.py")):
        page = pages.CHECKOUT / page
        linked = {target_of(page, link) for link in pages.links(page)}
        assert {path.resolve() for path in pages.CHECKOUT.glob(wanted)} - linked == set()
