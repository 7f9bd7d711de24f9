"""The keywords that `load` and `inspect` share, checked at the call."""

import os
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

from moe_sdk import _arguments
from moe_sdk.ir import Adapter

Source: TypeAlias = str | os.PathLike[str]
Backend = Literal["cpu", "vulkan", "auto"]
KvDtype = Literal["f16", "bf16", "f32"]
ExpertMode = Literal["auto", "eager", "on_demand"]
CachePolicy = Literal["frequency", "arc"]
IoMode = Literal["auto", "direct", "buffered", "mmap"]


@dataclass(kw_only=True, slots=True)
class LoadOptions:
    source: Source
    context_length: int | None
    kv_dtype: KvDtype
    experts: ExpertMode
    expert_cache: int | str | None
    cache_policy: CachePolicy
    io: IoMode
    structured_output: bool
    sidecar: Source | None
    draft_head: Source | None
    adapter: Adapter | None

    def __post_init__(self) -> None:
        _arguments.path_text("source", self.source)
        if self.sidecar is not None:
            _arguments.path_text("sidecar", self.sidecar)
        if self.draft_head is not None:
            _arguments.path_text("draft_head", self.draft_head)
        if self.context_length is not None:
            self.context_length = _arguments.integer("context_length", self.context_length, 2)
        _arguments.choice("kv_dtype", self.kv_dtype, get_args(KvDtype))
        _arguments.choice("experts", self.experts, get_args(ExpertMode))
        _arguments.choice("cache_policy", self.cache_policy, get_args(CachePolicy))
        _arguments.choice("io", self.io, get_args(IoMode))
        if not isinstance(self.structured_output, bool):
            raise TypeError("structured_output must be True or False")
        if self.expert_cache_bytes is not None and self.experts == "eager":
            raise ValueError("expert_cache cannot go with experts='eager', which holds them all")
        adapter = self.adapter
        if adapter is not None and (isinstance(adapter, type) or not hasattr(adapter, "describe")):
            raise TypeError("adapter must be an instance of a class with a describe() method")

    @property
    def expert_cache_bytes(self) -> int | None:
        size = self.expert_cache
        return None if size is None else _arguments.size("expert_cache", size)
