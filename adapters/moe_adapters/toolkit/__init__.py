"""Helpers that read the settings and the tensors which families share, from a folder or a GGUF.

With `moe_sdk.ir` and `moe_adapters.markups`, they are all that the built-in adapters use.
"""

from moe_adapters.toolkit import limits
from moe_adapters.toolkit._decoder import Decoder, plain_layer
from moe_adapters.toolkit._experts import (
    biased_mixture,
    feed_forward,
    gated_shared_mixture,
    mixture,
    with_routing,
)
from moe_adapters.toolkit._heads import HEAD_SKIPPED, draft_output, head_decoder, head_target
from moe_adapters.toolkit._mixers import delta_net, latent_attention, mamba2
from moe_adapters.toolkit._rope import RopeSettings, read_rope, rope_section
from moe_adapters.toolkit._source import Source, listed, rows_of

__all__ = [
    "HEAD_SKIPPED",
    "Decoder",
    "RopeSettings",
    "Source",
    "biased_mixture",
    "delta_net",
    "draft_output",
    "feed_forward",
    "gated_shared_mixture",
    "head_decoder",
    "head_target",
    "latent_attention",
    "limits",
    "listed",
    "mamba2",
    "mixture",
    "plain_layer",
    "read_rope",
    "rope_section",
    "rows_of",
    "with_routing",
]
