"""The application's view of a model's Experts: which are used, and which to have ready."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from moe_sdk._base import validate
from moe_sdk._loader.resources import LoadedModel


class Experts(validate.Sealed):
    """`model.experts`. A key is `(layer, expert)`, where every layer of the model counts."""

    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded = loaded
        self._counts = loaded.experts_by_layer
        self._head_count = loaded.native.footprint.expert_count - sum(self._counts)
        self._firsts = list(itertools.accumulate(self._counts, initial=self._head_count))

    def _number(self, key: Sequence[int]) -> int:
        try:
            layer, expert = key
        except (TypeError, ValueError):
            raise TypeError(f"keys must be (layer, expert) pairs, not {key!r:.80}") from None
        counts = self._counts
        # A long list must not hold the event loop, so plain valid keys skip the full checks.
        plain = type(layer) is type(expert) is int
        if not (plain and 0 <= layer < len(counts) and 0 <= expert < counts[layer]):
            layer = validate.integer("layer", layer, 0, len(counts) - 1)
            if not counts[layer]:
                raise ValueError(f"layer {layer} has no Experts")
            expert = validate.integer("expert", expert, 0, counts[layer] - 1)
        return self._firsts[layer] + expert

    def _numbers(self, keys: Iterable[Sequence[int]]) -> list[int]:
        if isinstance(keys, str | bytes) or not isinstance(keys, Iterable):
            raise TypeError(f"keys must be (layer, expert) pairs, not {type(keys).__name__}")
        pairs = keys.tolist() if isinstance(keys, np.ndarray) else keys
        return list(dict.fromkeys(map(self._number, pairs)))

    async def prefetch(self, keys: Iterable[Sequence[int]]) -> int:
        """Reads these Experts into the cache, in order, and returns how many of them it took.

        It stops when the cache holds nothing else, so put the most wanted first. Its reads yield
        to those of running sessions. Cancelled, it keeps what has arrived.
        """
        prefetcher = self._loaded.prefetcher
        request = prefetcher.start(self._numbers(keys), awaited=True)
        try:
            await request.ended.wait()
        finally:
            prefetcher.end(request)
        if request.error is not None:
            raise request.error
        return request.held

    def warm(self, keys: Iterable[Sequence[int]]) -> None:
        """Like `prefetch`, in the background. A read that fails ends it, and is logged."""
        self._loaded.prefetcher.start(self._numbers(keys), awaited=False)

    def usage(self) -> NDArray[np.int64]:
        """How many tokens have gone to each Expert since the load, as `[layer, expert]`."""
        tokens = self._loaded.native.expert_tokens()[self._head_count :]
        table = np.zeros((len(self._counts), max(self._counts)), np.int64)
        table[np.arange(table.shape[1]) < np.array(self._counts)[:, None]] = tokens
        return table

    def hot(self, n: int | None = None) -> list[tuple[int, int]]:
        """The keys of the `n` most used Experts, or of all that were used, the most used first."""
        table = self.usage()
        used = int(np.count_nonzero(table))
        count = used if n is None else min(used, validate.integer("n", n, 0))
        layers, experts = np.divmod(
            np.argsort(-table, axis=None, kind="stable")[:count], max(1, table.shape[1])
        )
        return list(zip(layers.tolist(), experts.tolist(), strict=True))
