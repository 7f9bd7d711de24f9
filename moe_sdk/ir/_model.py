"""A whole model, as layers of blocks and not as tensor operations."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from moe_sdk.ir._feed_forwards import FeedForward, Mixture
from moe_sdk.ir._mixers import Attention, CompressedAttention, DeltaNet, LatentAttention
from moe_sdk.ir._streams import GatedStreams, NgramEmbedding, SinkhornStreams
from moe_sdk.ir._weights import Norm, Shapes, Weight

Input: TypeAlias = Norm | SinkhornStreams | GatedStreams
Mixer: TypeAlias = Attention | LatentAttention | CompressedAttention | DeltaNet


@dataclass(frozen=True, kw_only=True, slots=True)
class Layer:
    """`x += residual_scale * block(norm(x))`, for the mixer and then for the feed-forward.

    With several streams, each input says how its block reads and joins them instead.
    """

    mixer_input: Input
    mixer: Mixer
    feed_forward_input: Input
    feed_forward: FeedForward | Mixture
    residual_scale: float = 1.0
    ngrams: NgramEmbedding | None = None
    """It comes before the mixer."""


@dataclass(frozen=True, kw_only=True, slots=True)
class ChatFormat:
    """What a family needs beyond its checkpoint's own tokenizer and chat template."""

    stop_tokens: Sequence[str] = ()
    """More tokens that end a reply; those that the vocabulary lacks are ignored."""
    gguf_pre_tokenizer: str | None = None
    """Replaces `tokenizer.ggml.pre`, for a family that the converter mislabels."""


@dataclass(frozen=True, kw_only=True, slots=True)
class ModelIR:
    family: str
    vocabulary_size: int
    hidden_size: int
    context_length: int
    """The longest sequence that the model was made for."""
    embedding: Weight
    layers: Sequence[Layer]
    head_input: Input
    head: Weight
    streams: int = 1
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    chat: ChatFormat = ChatFormat()
    skipped: Sequence[str] = ()
    """Shell-style patterns for the tensors left unread on purpose. Any other is an error."""

    def _input_shapes(self, reader: Input, *, for_head: bool = False) -> Shapes:
        if isinstance(reader, Norm):
            return reader._shapes(self.hidden_size)
        return reader._shapes(self.hidden_size, self.streams, for_head=for_head)

    def _shapes(self) -> Shapes:
        yield self.embedding, (self.vocabulary_size, self.hidden_size)
        for layer in self.layers:
            if layer.ngrams is not None:
                yield from layer.ngrams._shapes(self.hidden_size, self.streams)
            yield from self._input_shapes(layer.mixer_input)
            yield from layer.mixer._shapes(self.hidden_size)
            yield from self._input_shapes(layer.feed_forward_input)
            if isinstance(layer.feed_forward, Mixture):
                yield from layer.feed_forward._shapes(self.hidden_size, self.vocabulary_size)
            else:
                yield from layer.feed_forward._shapes(self.hidden_size)
        yield from self._input_shapes(self.head_input, for_head=True)
        yield self.head, (self.vocabulary_size, self.hidden_size)
