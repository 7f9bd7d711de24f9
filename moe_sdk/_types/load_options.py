"""The keywords that `load` and `inspect` share, checked at the call."""

import os
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

from moe_sdk._base import validate
from moe_sdk.ir import Adapter

Source: TypeAlias = str | os.PathLike[str]
Backend = Literal["cpu", "vulkan", "auto"]
KvDtype = Literal["f16", "bf16", "f32", "q8"]
ExpertMode = Literal["auto", "eager", "on_demand"]
CachePolicy = Literal["frequency", "arc"]
IoMode = Literal["auto", "direct", "buffered", "mmap"]

PREFIX_CACHE_SIZE = "20GiB"


@dataclass(kw_only=True, slots=True)
class LoadOptions:
    source: Source
    context_length: int | None
    kv_dtype: KvDtype
    prefix_cache: Source | None
    prefix_cache_size: int | str
    experts: ExpertMode
    expert_cache: int | str | None
    cache_policy: CachePolicy
    io: IoMode
    structured_output: bool
    sidecar: Source | None
    draft_head: Source | None
    adapter: Adapter | None

    def __post_init__(self) -> None:
        validate.path_text("source", self.source)
        if self.sidecar is not None:
            validate.path_text("sidecar", self.sidecar)
        if self.draft_head is not None:
            validate.path_text("draft_head", self.draft_head)
        if self.prefix_cache is not None:
            self.prefix_cache = validate.path("prefix_cache", self.prefix_cache)
        self.prefix_cache_size = validate.size("prefix_cache_size", self.prefix_cache_size)
        if self.context_length is not None:
            self.context_length = validate.integer("context_length", self.context_length, 2)
        validate.choice("kv_dtype", self.kv_dtype, get_args(KvDtype))
        validate.choice("experts", self.experts, get_args(ExpertMode))
        validate.choice("cache_policy", self.cache_policy, get_args(CachePolicy))
        validate.choice("io", self.io, get_args(IoMode))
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
        return None if size is None else validate.size("expert_cache", size)
