"""Where an integration's model runs: on the application's event loop, or in the background."""

import os
import threading
import weakref
from collections.abc import Mapping
from typing import Any, Self, TypeAlias

import anyio.to_thread

import moe_sdk
from moe_sdk.integrations._background import CLOSED, LOAD_KEYWORDS, Background
from moe_sdk.integrations._loops import Loop, running_loop

ModelOrSource: TypeAlias = moe_sdk.Model | str | os.PathLike[str]


class _Borrowed:
    """The application's own model."""

    def __init__(self, model: moe_sdk.Model) -> None:
        loop = running_loop()
        if loop is None:
            raise RuntimeError(
                "with a loaded Model, make this object on the event loop that loaded it; "
                "anywhere else, give the model's source instead"
            )
        self.model = model
        self.loop = loop


class _Shared:
    """The Background of all hosts with one source and keywords, which stops when they are gone.

    Applications make a framework's model for each set of sampling settings, as if it were free.
    """

    def __init__(self, source: str, options: Mapping[str, Any]) -> None:
        self.key = (source, dict(options))
        self.background = Background(source, options)
        self.hosts: weakref.WeakSet[Host] = weakref.WeakSet()
        weakref.finalize(self, self.background.stop)


_shared: weakref.WeakSet[_Shared] = weakref.WeakSet()
_sharing = threading.Lock()


class Host:
    def __init__(self, model: ModelOrSource, options: Mapping[str, Any]) -> None:
        if unknown := sorted(options.keys() - LOAD_KEYWORDS):
            raise TypeError(f"unknown keywords {unknown}; `load` takes {sorted(LOAD_KEYWORDS)}")
        self._closed = False
        self._place: _Shared | _Borrowed
        if isinstance(model, moe_sdk.Model):
            if options:
                raise ValueError(f"{sorted(options)} cannot go with a Model, which is loaded")
            self.name = model.plan.family
            self._place = _Borrowed(model)
        elif isinstance(model, str | os.PathLike):
            self.name = os.fspath(model)
            if not self.name:
                raise ValueError("the model's source must not be empty")
            self._place = self._share(options)
        else:
            raise TypeError(
                f"model must be a Model, a string or a path, not {type(model).__name__}"
            )

    def _share(self, options: Mapping[str, Any]) -> _Shared:
        with _sharing:
            usable = (each for each in _shared if each.background.is_usable)
            shared = next((each for each in usable if each.key == (self.name, options)), None)
            shared = shared or _Shared(self.name, options)
            shared.hosts.add(self)
            _shared.add(shared)
            return shared

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @property
    def loaded(self) -> moe_sdk.Model | None:
        place = self._place
        return place.model if isinstance(place, _Borrowed) else place.background.loaded

    def loop(self) -> Loop:
        if self._closed:
            raise moe_sdk.ClosedError(CLOSED)
        place = self._place
        return place.loop if isinstance(place, _Borrowed) else place.background.loop()

    async def model(self) -> moe_sdk.Model:
        """To be called on `loop()`."""
        place = self._place
        return place.model if isinstance(place, _Borrowed) else await place.background.model()

    def _leave(self) -> Background | None:
        """The Background that this stopped, if nobody else needs it."""
        self._closed = True
        if isinstance(self._place, _Borrowed):
            return None
        with _sharing:
            self._place.hosts.discard(self)
            if self._place.hosts:
                return None
            self._place.background.stop()
            return self._place.background

    def close(self) -> None:
        if background := self._leave():
            background.close()

    async def aclose(self) -> None:
        if background := self._leave():
            await anyio.to_thread.run_sync(background.close, abandon_on_cancel=True)
