"""A model for an application's tests, whose replies follow a script.

It is a real model, with real sessions, so everything but the words behaves as it will in use.
"""

from collections.abc import Iterable
from typing import Any

from moe_sdk._api.runtime import Loading, Runtime
from moe_sdk._base import validate
from moe_sdk._base.json_values import copied_json
from moe_sdk.sync import _mirrors
from moe_sdk.testing._script import Call, Line, Script, checked_lines
from moe_sdk.testing._tiny_model import load_tiny_model

__all__ = ["call", "scripted"]


def call(name: str, /, **arguments: Any) -> Call:
    """A call of a tool, as a reply of `scripted` or as a part of one."""
    return Call(validate.text("name", name), copied_json("a call's arguments", arguments))


class _Scripted(Loading):
    def __enter__(self) -> _mirrors.Model:
        self._model = _mirrors.loaded(self)
        return self._model

    def __exit__(self, *exception: object) -> None:
        self._model.close()


def scripted(replies: Iterable[Line], *, context_length: int = 65536) -> _Scripted:
    """A model whose replies are these, in the order in which they are asked for.

    A reply is a text, a `call`, or a list of both. Each byte of text is a token. Use the result as
    that of `moe_sdk.load`; a plain `with` gives a `moe_sdk.sync.Model`.
    """
    lines, runtime = checked_lines(replies), Runtime(threads=1)

    async def load() -> Any:
        model = await load_tiny_model(runtime, context_length)
        model._loaded.script = Script(model._loaded.assets, lines)
        return model

    return _Scripted(runtime, load)
