"""Writes GGUF and safetensors files whose headers hold whatever they are given."""

import json
import math
import struct

from moe_sdk._checkpoints.formats import GGUF_FORMATS, SAFETENSORS_FORMATS

_GGUF_TYPES = {kind.name: number for number, kind in GGUF_FORMATS.items()}


def gguf_string(text):
    content = text.encode()
    return struct.pack("<Q", len(content)) + content


def gguf_value(value):
    """Its type and its bytes. What GGUF cannot hold becomes a string."""
    if isinstance(value, bool):
        return 7, bytes([value])
    if isinstance(value, int) and -(2**63) <= value < 2**64:
        return (11, struct.pack("<q", value)) if value < 0 else (10, struct.pack("<Q", value))
    if isinstance(value, float):
        return 12, struct.pack("<d", value)
    if isinstance(value, list):
        items = [gguf_value(item) for item in value]
        kind = items[0][0] if items else 0
        kept = [content for item_kind, content in items if item_kind == kind]
        return 9, struct.pack("<IQ", kind, len(kept)) + b"".join(kept)
    return 8, gguf_string(str(value))


def gguf_start(tensor_count, key_count):
    return b"GGUF" + struct.pack("<IQQ", 3, tensor_count, key_count)


def gguf_header(metadata, tensors):
    """And the size of the data. A tensor is its format's name, and then its shape."""
    parts, size = [gguf_start(len(tensors), len(metadata))], 0
    for key, value in metadata.items():
        kind, content = gguf_value(value)
        parts += [gguf_string(key), struct.pack("<I", kind), content]
    for name, (kind, *shape) in tensors.items():
        number = _GGUF_TYPES.get(kind, 99)
        fields = (len(shape), *reversed(shape), number, size % 2**64)
        parts += [gguf_string(name), struct.pack(f"<I{len(shape)}QIQ", *fields)]
        stored = GGUF_FORMATS.get(number, GGUF_FORMATS[0])
        size += math.prod(shape) // stored.block_weights * stored.block_bytes
        size += -size % 32
    header = b"".join(parts)
    return header + bytes(-len(header) % 32), size


def safetensors_entries(tensors):
    entries, size = {}, 0
    for name, (kind, *shape) in tensors.items():
        stored = SAFETENSORS_FORMATS.get(kind, SAFETENSORS_FORMATS["U8"])
        end = size + math.prod(shape) * stored.block_bytes
        entries[name] = {"dtype": kind, "shape": shape, "data_offsets": [size, end]}
        size = end
    return entries, size


def safetensors_header(entries):
    text = json.dumps(entries).encode()
    return struct.pack("<Q", len(text)) + text


def split_safetensors(content):
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


def write_hollow(path, header, data_bytes):
    """The data is a hole, so it costs nothing."""
    with path.open("wb") as file:
        file.write(header)
        file.truncate(len(header) + min(data_bytes, 1 << 30))
    return path
