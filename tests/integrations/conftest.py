import pytest

import moe_sdk


@pytest.fixture
def sessions(monkeypatch):
    """Every session that is opened, whose snapshots outlive it."""
    opened, original = [], moe_sdk.Model.session

    def session(model, **keywords):
        opened.append(original(model, **keywords))
        return opened[-1]

    monkeypatch.setattr(moe_sdk.Model, "session", session)
    return opened


@pytest.fixture
def closed(monkeypatch):
    """Every session that has been closed, on whichever thread."""
    found, original = [], moe_sdk.Session.close

    def close(session):
        original(session)
        found.append(session)

    monkeypatch.setattr(moe_sdk.Session, "close", close)
    return found
