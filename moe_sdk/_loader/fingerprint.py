"""Says which saved sessions belong to a model, and whose state it can use as it is."""

import dataclasses
import functools
import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from moe_sdk._checkpoints import files
from moe_sdk._checkpoints.checkpoint import Checkpoint, Tensor
from moe_sdk._native.binding import CORE_FILE
from moe_sdk.ir import ChatFormat, Mixture, ModelIR

_TENSORS_OF_A_KIND = 32
_SAMPLES_OF_A_TENSOR = 8
_SAMPLE_BYTES = 8 << 10


@dataclass(frozen=True, kw_only=True, slots=True)
class Identity:
    weights: str
    """Part of format 1, so it must never be worked out in another way."""
    state: str
    """Changes with anything else that the bytes of state depend on."""


def weights_digest(checkpoint: Checkpoint) -> str:
    """Of samples of some tensors of each kind, wherever and in however many files they lie."""
    kinds: defaultdict[str, list[Tensor]] = defaultdict(list)
    for name in sorted(checkpoint.tensors):
        kinds[re.sub("[0-9]+", "", name)].append(checkpoint.tensors[name])
    digest = hashlib.sha256()
    for tensors in kinds.values():
        count = min(len(tensors), _TENSORS_OF_A_KIND)
        for tensor in (tensors[index * len(tensors) // count] for index in range(count)):
            digest.update(f"{tensor.name} {tensor.format.name} {tensor.size_bytes}".encode())
            size, last = min(tensor.size_bytes, _SAMPLE_BYTES), _SAMPLES_OF_A_TENSOR - 1
            starts = {(tensor.size_bytes - size) * index // last for index in range(last + 1)}
            with files.opened(tensor.file) as (file, _):
                for start in sorted(starts):
                    file.seek(tensor.offset + start)
                    digest.update(file.read(size))
    return digest.hexdigest()


def _settings(value: object) -> Iterator[str]:
    """Of a mixture's Experts, which can be thousands, the first stands for all."""
    if dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            item = getattr(value, field.name)
            if isinstance(item, ChatFormat):  # it makes the tokens, and not their state
                continue
            if isinstance(value, Mixture) and field.name == "experts":
                item = item[0]
            for part in item if field.name in ("layers", "sublayers") else [item]:
                yield from _settings(part)
    else:
        yield repr(value)


@functools.cache
def _build() -> bytes:
    return hashlib.sha256(CORE_FILE.read_bytes()).digest()


def identify(checkpoint: Checkpoint, model: ModelIR, *choices: str) -> Identity:
    """`choices` are those made at load that change state. It reads files: call it off the loop."""
    state = hashlib.sha256(_build() + repr(choices).encode())
    for setting in _settings(model):
        state.update(setting.encode() + b"\n")
    return Identity(weights=weights_digest(checkpoint), state=state.hexdigest())


def file_times(checkpoint: Checkpoint) -> list[int]:
    """For state that is used unasked. They catch an edit that the digest's samples miss."""
    times = []
    for path in sorted({tensor.file for tensor in checkpoint.tensors.values()}):
        with files.opened(path) as (file, _):
            times.append(os.fstat(file.fileno()).st_mtime_ns)
    return times
