"""Where a framework's model runs: on the application's event loop, or on the background one.

Applications make a framework's model for each set of sampling settings, as if that were free. So
those with one source and the same keywords share a model, which loads at its first use.
"""

import inspect
import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeAlias

import anyio

import moe_sdk
from moe_sdk import ClosedError, sync
from moe_sdk._base.concurrency import in_daemon_thread
from moe_sdk._base.json_values import Json
from moe_sdk._base.loops import Background, Loop
from moe_sdk._conversation.history import History
from moe_sdk._conversation.tokenizing import count_tokens
from moe_sdk._text.messages import ChatSettings, checked_new_message, checked_reasoning
from moe_sdk._text.tools import checked_tools

ModelOrSource: TypeAlias = moe_sdk.Model | sync.Model | str | os.PathLike[str]

LOAD_KEYWORDS = frozenset(inspect.signature(moe_sdk.load).parameters) - {"source"}
_CLOSED = "the model was closed; make a new one"


class _Shared:
    def __init__(self, source: str, options: Mapping[str, Any]) -> None:
        moe_sdk.load(source, **options).close()  # raises for a wrong keyword
        self.key = (source, dict(options))
        self.hosts: weakref.WeakSet[Host] = weakref.WeakSet()
        self.loaded: sync.Model | None = None
        self._background: Background | None = None
        self._loading = anyio.Lock()
        self._load_scope: anyio.CancelScope | None = None
        self._closed = False

    @property
    def is_usable(self) -> bool:
        background = self._background
        return not self._closed and (background is None or background.loop.process == os.getpid())

    def loop(self) -> Loop:
        with _sharing:
            if self._closed:
                raise ClosedError(_CLOSED)
            if self._background is None:
                self._background = Background.enter()
                self._leave = weakref.finalize(self, self._background.leave)
            return self._background.loop

    async def model(self) -> moe_sdk.Model:
        """Runs on `loop()`. A load that fails or is cancelled is tried again by the next caller."""
        async with self._loading:
            if self.loaded is None and not self._closed:
                with anyio.CancelScope() as self._load_scope:
                    self.loaded = sync.Model(await moe_sdk.load(self.key[0], **self.key[1]))
        if self.loaded is None or self._closed:
            raise ClosedError(_CLOSED)
        return self.loaded._async

    async def _unload(self) -> None:
        if self._load_scope is not None:
            self._load_scope.cancel()
        async with self._loading:
            loaded, self.loaded = self.loaded, None
        if loaded is not None:
            await loaded._async.aclose()
            loaded._leave()

    def close(self) -> None:
        """Blocks until the model is freed."""
        if (background := self._background) is not None and self._leave.alive:
            if background.loop.process == os.getpid():
                background.loop.call(self._unload)
            if self._leave():
                background.join()


_shared: weakref.WeakSet[_Shared] = weakref.WeakSet()
_sharing = threading.Lock()


class Host:
    """One framework object's use of a model: the application's own, or one loaded from a source."""

    def __init__(self, model: ModelOrSource, options: Mapping[str, Any]) -> None:
        if unknown := sorted(options.keys() - LOAD_KEYWORDS):
            raise TypeError(f"unknown keywords {unknown}; `load` takes {sorted(LOAD_KEYWORDS)}")
        self._closed = False
        self._shared: _Shared | None = None
        if isinstance(model, moe_sdk.Model | sync.Model):
            if options:
                raise ValueError(f"{sorted(options)} cannot go with a Model, which is loaded")
            self._given = model  # a sync model closes when it is dropped
            self._model = model._async if isinstance(model, sync.Model) else model
            self.name, self._loop = model.plan.family, self._model._loaded.native.engine.loop
            if isinstance(model, moe_sdk.Model) and not self._loop.is_current:
                raise RuntimeError(
                    "with a loaded Model, make this object on the event loop that loaded it; "
                    "anywhere else, give the model's source instead"
                )
        elif isinstance(model, str | os.PathLike):
            self.name = os.fspath(model)
            if not self.name:
                raise ValueError("the model's source must not be empty")
            with _sharing:
                usable = (each for each in _shared if each.is_usable)
                found = next((each for each in usable if each.key == (self.name, options)), None)
                self._shared = found or _Shared(self.name, options)
                self._shared.hosts.add(self)
                _shared.add(self._shared)
        else:
            kind = type(model).__name__
            raise TypeError(f"model must be a Model, a string or a path, not {kind}")

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @property
    def loaded(self) -> moe_sdk.Model | None:
        if self._shared is None:
            return self._model
        return None if (loaded := self._shared.loaded) is None else loaded._async

    def loop(self) -> Loop:
        if self._closed:
            raise ClosedError(_CLOSED)
        return self._shared.loop() if self._shared else self._loop

    async def model(self) -> moe_sdk.Model:
        """Runs on `loop()`."""
        return await self._shared.model() if self._shared else self._model

    def model_now(self) -> moe_sdk.Model:
        """Blocks while it loads."""
        loop = self.loop()
        return self.loaded or loop.call(self.model)

    def count_tokens(self, messages: list[Json], tools: Sequence[Json], reasoning: Any) -> int:
        """Works on the caller's thread, since frameworks count in plain calls on any loop."""
        loaded = self.model_now()._loaded
        history = History.empty(loaded.assets)
        history.settings = ChatSettings(
            tools=checked_tools(tools), reasoning=checked_reasoning(reasoning)
        )
        history.check_chat()
        history.add_messages([checked_new_message(each) for each in messages], replace=True)
        return count_tokens(history, loaded.plan.context_length)

    def _leave(self) -> _Shared | None:
        """What is to be closed, if this was its last host."""
        self._closed = True
        if self._shared is None:
            return None
        with _sharing:
            self._shared.hosts.discard(self)
            self._shared._closed = not self._shared.hosts
            return self._shared if self._shared._closed else None

    def close(self) -> None:
        if shared := self._leave():
            shared.close()

    async def aclose(self) -> None:
        if shared := self._leave():
            await in_daemon_thread(shared.close)  # which starts even under a cancellation
