"""Reads every weight of a program, and lists those that are not finite."""

from collections.abc import Callable
from dataclasses import dataclass

from moe_sdk._base.progress import Progress
from moe_sdk._checkpoints import finite
from moe_sdk._compiler.binding import Program


@dataclass(frozen=True, kw_only=True, slots=True)
class Damage:
    file: str
    tensor: str
    layer: int | None = None
    expert: int | None = None
    """These two are set for a part of one of the model's Experts."""

    def __str__(self) -> str:
        expert = "" if self.expert is None else f"layer {self.layer}, Expert {self.expert}: "
        return f"{expert}{self.tensor} in {self.file}"


def find_damage(program: Program, on_progress: Callable[[Progress], object]) -> list[Damage]:
    """In the order of the files."""
    experts = {
        weight: {"layer": layer, "expert": number}
        for layer, mixture in program.mixtures().items()
        for number, expert in enumerate(mixture.experts)
        for weight, _ in expert._shapes(program.model.hidden_size)
    }
    weights = [(tensor, experts.get(weight, {})) for weight, tensor in program.tensors.items()]
    weights += [(tensor, {}) for tensor in program.head_tensors.values()]
    weights.sort(key=lambda pair: (pair[0].file, pair[0].offset))
    done, total = 0, sum(finite.stored_bytes(tensor) for tensor, _ in weights)

    def on_read(size_bytes: int) -> None:
        nonlocal done
        done += size_bytes
        on_progress(Progress(stage="weights", done=done, total=total))

    found = (
        Damage(file=str(tensor.file), tensor=tensor.name, **place)
        for tensor, place in weights
        if not finite.is_finite(tensor, on_read)
    )
    return list(dict.fromkeys(found))  # a fused tensor may be several weights
