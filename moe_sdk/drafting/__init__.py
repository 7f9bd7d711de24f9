"""Drafters for `Session.stream`. Any object with the `propose` of `Drafter` is one too."""

from moe_sdk._types.drafter import Drafter
from moe_sdk.drafting._lookup import NGramDrafter, PredictionDrafter
from moe_sdk.drafting._models import HeadDrafter, ModelDrafter

__all__ = ["Drafter", "HeadDrafter", "ModelDrafter", "NGramDrafter", "PredictionDrafter"]

for _name in __all__[1:]:
    globals()[_name].__module__ = __name__
del _name
