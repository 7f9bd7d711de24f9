"""A whole model, as layers of blocks and not as tensor operations."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from moe_sdk.ir._chat import ChatFormat
from moe_sdk.ir._heads import DraftHead
from moe_sdk.ir._layers import Input, Layer, Sequential, Sizes, input_shapes
from moe_sdk.ir._weights import Shapes, Weight


@dataclass(frozen=True, kw_only=True, slots=True)
class ModelIR:
    family: str
    vocabulary_size: int
    hidden_size: int
    context_length: int
    """The longest sequence that the model was made for."""
    embedding: Weight
    layers: Sequence[Layer | Sequential]
    head_input: Input
    head: Weight
    streams: int = 1
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    chat: ChatFormat = field(default_factory=ChatFormat)
    skipped: Sequence[str] = ()
    """Shell-style patterns for the tensors left unread on purpose. Any other is an error."""
    draft_head: DraftHead | None = None
    """The head is not always loaded, so its tensors must also be among `skipped`."""
    logit_cap: float | None = None
    """After their scale, logits become `logit_cap * tanh(logit / logit_cap)`."""

    def _sizes(self) -> Sizes:
        return Sizes(self.hidden_size, self.streams, self.vocabulary_size)

    def _shapes(self) -> Shapes:
        yield self.embedding, (self.vocabulary_size, self.hidden_size)
        for layer in self.layers:
            yield from layer._shapes(self._sizes())
        yield from input_shapes(self.head_input, self._sizes(), for_head=True)
        yield self.head, (self.vocabulary_size, self.hidden_size)
