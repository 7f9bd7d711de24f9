"""Checks of how a bad file is refused."""

import tracemalloc
from contextlib import contextmanager

import pytest

import moe_sdk
from tests.support.sessions import logits_of


async def assert_refused(source, file, cause, error=moe_sdk.ModelFileError, **options):
    with pytest.raises(error, match=cause) as raised:
        await logits_of(source, [1, 2], **options)
    assert str(file) in str(raised.value)


@contextmanager
def past(limit, within_bytes):
    """The body must be refused for that limit, and Python's memory must stay within a size."""
    tracemalloc.start()
    try:
        with pytest.raises(limit.error, match=f"the limit of [0-9,]+ {limit.unit}$") as raised:
            yield raised
        assert tracemalloc.get_traced_memory()[1] < within_bytes
    finally:
        tracemalloc.stop()
