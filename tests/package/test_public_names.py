"""Nothing that users can depend on comes, goes or changes unnoticed."""

import difflib

import pytest

from tests.package import surface


def test_the_record_has_each_public_module():
    assert list(surface.recorded()) == list(surface.SECTIONS)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # what Ray's own imports raise
@pytest.mark.parametrize(
    "section",
    [
        pytest.param(name, marks=[pytest.mark.integrations] * surface.needs_extras(name))
        for name in surface.SECTIONS
    ],
)
def test_the_public_names_are_the_recorded_ones(section):
    then, now = surface.recorded().get(section, []), list(surface.SECTIONS[section]())
    if diff := "\n".join(difflib.unified_diff(then, now, "recorded", "now", lineterm="")):
        advice = "If this is meant and breaks no caller, run `python -m tests.package.surface`."
        pytest.fail(f"{diff}\n\n{advice}", pytrace=False)
