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
from moe_adapters.toolkit._mixers import delta_net, latent_attention, mamba2
from moe_adapters.toolkit._rope import RopeSettings, read_rope, rope_section
from moe_adapters.toolkit._source import Source, listed, rows_of

__all__ = [
    "Decoder",
    "RopeSettings",
    "Source",
    "biased_mixture",
    "delta_net",
    "feed_forward",
    "gated_shared_mixture",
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
