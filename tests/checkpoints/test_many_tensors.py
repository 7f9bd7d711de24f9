"""Ten times the tensors take ten times the work and memory to read and compile, and no more.

Work is counted in lines of Python, which a busy machine does not change.
"""

import sys
import tracemalloc

import pytest

from moe_adapters.olmoe import Olmoe
from moe_sdk._checkpoints.source import open_checkpoint
from moe_sdk._compiler.adapters import describe
from moe_sdk._compiler.binding import bind
from tests.fuzz import layouts


def model_with(path, layers, experts):
    settings, tensors = layouts.layout(path.name)
    is_gguf = path.suffix == ".gguf"
    prefix = "blk.{}." if is_gguf else "model.layers.{}."
    old_experts = settings["expert_count" if is_gguf else "num_experts"]
    first = {n: each for n, each in tensors.items() if n.startswith(prefix.format(0))}
    tensors = {n: each for n, each in tensors.items() if not n.startswith(prefix.split("{")[0])}
    for layer in range(layers):
        for name, (kind, *shape) in first.items():
            if ".experts." in name and ".experts.0." not in name:
                continue
            name = name.replace(prefix.format(0), prefix.format(layer))
            stacked = [experts, *shape[1:]] if shape[0] == old_experts else shape
            for expert in range(experts if ".experts." in name else 1):
                tensors[name.replace(".experts.0.", f".experts.{expert}.")] = [kind, *stacked]
    keys = ("block_count", "expert_count") if is_gguf else ("num_hidden_layers", "num_experts")
    return layouts.write(path, settings | dict(zip(keys, (layers, experts), strict=True)), tensors)


def cost_of(path):
    lines = 0

    def count(*_):
        nonlocal lines
        lines += 1
        return count

    earlier = sys.gettrace()
    tracemalloc.start()
    sys.settrace(count)
    try:
        checkpoint = open_checkpoint(path)
        program = bind(describe(checkpoint, Olmoe()), checkpoint)
        return len(program.tensors), lines, tracemalloc.get_traced_memory()[1]
    finally:
        sys.settrace(earlier)
        tracemalloc.stop()


@pytest.mark.parametrize(("layers", "experts"), [(30, 20), (3, 200)])
@pytest.mark.parametrize("name", ["olmoe", "olmoe.gguf"])
def test_the_cost_is_in_proportion_to_the_tensors(tmp_path, name, layers, experts):
    few, many = (cost_of(model_with(tmp_path / name, *n)) for n in ((3, 20), (layers, experts)))
    tensors, lines, memory = (more / less for more, less in zip(many, few, strict=True))
    assert tensors > 8
    assert lines < 1.2 * tensors
    assert memory < 1.5 * tensors
