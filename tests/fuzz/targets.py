"""One check for each reader: whatever the input, it works or raises its documented error.

A target is a context manager over a scratch folder, and gives a function of `Choices`, which
returns whether the input was accepted. No choice at all gives a sound input.
"""

import ast
import contextlib
import functools
import hashlib
import itertools
import json
import re
import shutil
from pathlib import Path

import anyio
import anyio.from_thread
import numpy as np

import moe_adapters
import moe_sdk
from moe_sdk._checkpoints.formats import GGUF_FORMATS, SAFETENSORS_FORMATS
from moe_sdk._checkpoints.source import open_checkpoint
from moe_sdk._compiler.adapters import describe
from moe_sdk._compiler.binding import bind
from moe_sdk._sidecar.reader import open_sidecar
from tests.fuzz import layouts, writing
from tests.support import calls, chats, families
from tests.support.sessions import raw_session
from tests.support.turns import answer, bits

TESTS = Path(__file__).parents[1]
SECONDS = 30
REFUSALS = (moe_sdk.ModelFileError, moe_sdk.UnsupportedModelError)
FORMATS = sorted({*SAFETENSORS_FORMATS, *(kind.name for kind in GGUF_FORMATS.values())})


def _words(folder):
    """What a package's code spells, which includes every key that it reads."""
    trees = (ast.parse(path.read_bytes()) for path in Path(folder).glob("*.py"))
    texts = (node.value for tree in trees for node in ast.walk(tree) if hasattr(node, "kind"))
    words = (word for text in texts if isinstance(text, str) for word in text.split("|"))
    return sorted({word for word in words if re.fullmatch(r"[a-z][\w.]+", word)})


def _accepted(read, place, errors=REFUSALS):
    try:
        read()
    except errors as error:
        assert str(place) in str(error), "the error must name the file"  # noqa: PT017
        return False
    return True


def _assert_within_their_files(tensors):
    ordered = sorted(tensors, key=lambda each: (each.file, each.offset, each.size_bytes))
    for tensor in ordered:
        assert 0 <= tensor.offset <= tensor.offset + tensor.size_bytes <= tensor.file.stat().st_size
    for first, second in itertools.pairwise(ordered):
        assert first.file != second.file or first.offset + first.size_bytes <= second.offset


def _read_headers(path):
    _assert_within_their_files(open_checkpoint(path).tensors.values())


def _edit_tensors(choices, tensors):
    while tensors and choices.one_in(3):
        name = choices.of(list(tensors))
        kind, *shape = tensors.pop(name)
        size = choices.of([0, 1, 2, 7, 32, 2**31, 2**32, 2**63])
        shapes = [shape[1:], shape[::-1], [size, *shape], [size, *shape[1:]], [*shape[:-1], size]]
        changed = choices.of([[kind, *choices.of(shapes)], [choices.of(FORMATS), *shape], None])
        if changed:
            tensors[name] = changed
        if choices.one_in(8):
            suffix = choices.of(["_scale", "_scale_inv", "_blocks", "_bias"])
            tensors[name + suffix] = [choices.of(FORMATS), *choices.of([[], *shapes])]


@contextlib.contextmanager
def gguf(scratch):
    words = ["general.alignment", "general.architecture", "split.no", "split.count"]

    def check(choices):
        parts = choices.of([1, 2])
        for part in range(parts):
            metadata = {"general.architecture": "a", "a.b": [[1, 2], [3]], "c": ["é", ""], "d": 0.5}
            metadata |= {"split.no": part, "split.count": parts}
            tensors = {f"a{part}": ["F32", 2, 3], f"b{part}": ["Q8_0", 2, 1, 32]}
            choices.edits(metadata, words)
            _edit_tensors(choices, tensors)
            header, size = writing.gguf_header(metadata, tensors)
            path = scratch / f"model-0000{part + 1}-of-0000{parts}.gguf"
            writing.write_hollow(path, choices.damaged(header), size)
        return _accepted(lambda: _read_headers(path), scratch)

    yield check


@contextlib.contextmanager
def safetensors(scratch):
    words = ["a", "b", "/a", "a/b", ".", "config.json", "__metadata__", "dtype", *FORMATS]

    def write_json(choices, name, value):
        choices.edits(value, words, most=1)
        (scratch / name).write_bytes(choices.damaged(json.dumps(value).encode()))

    def check(choices):
        for shard in "ab":
            tensors = {f"{shard}0": ["BF16", 2, 3], f"{shard}1": ["U8"], f"{shard}2": ["F32", 0]}
            _edit_tensors(choices, tensors)
            entries, size = writing.safetensors_entries(tensors)
            choices.edits(entries, words, most=2)
            header = choices.damaged(writing.safetensors_header(entries))
            writing.write_hollow(scratch / shard, header, size)
        write_json(choices, "model.safetensors.index.json", {"weight_map": {"a0": "a", "b0": "b"}})
        write_json(choices, "config.json", {"model_type": "a"})
        return _accepted(lambda: _read_headers(scratch), scratch)

    yield check


def _resize(tree, old, new):
    for key, value in list(tree.items() if isinstance(tree, dict) else enumerate(tree)):
        if isinstance(value, dict | list):
            _resize(value, old, new)
        elif type(value) is int and value == old:
            tree[key] = new


async def _inspect_and_run(source, options, *, runs):
    with anyio.fail_after(SECONDS):
        plan = await moe_sdk.inspect(source, threads=1, memory="64MiB", **options)
        assert plan.family in str(plan)
        if runs and plan.fits:
            async with moe_sdk.load(source, threads=1, memory="64MiB", **options) as model:
                with contextlib.suppress(moe_sdk.NumericError, moe_sdk.ContextOverflowError):
                    assert np.isfinite(await model.logits([0] * 5)).all()


@contextlib.contextmanager
def config(scratch):
    words = _words(moe_adapters.__path__[0])

    def check(choices):
        name, options = choices.of([*layouts.NAMES, layouts.HEAD]), {}
        settings, tensors = layouts.layout(name)
        choices.edits(settings, words)
        _edit_tensors(choices, tensors)
        if tensors and choices.one_in(4):  # everywhere at once, so that the shapes may still fit
            old = choices.of([0, *choices.of(list(tensors.values()))[1:]])
            _resize([settings, tensors], old, choices.of([0, 1, 2, 7, 48, old + 1, 2 * old]))
        source = layouts.write(scratch / name, settings, tensors)
        if name == layouts.HEAD:
            options["draft_head"] = source
            source = layouts.write(scratch / "target", *layouts.layout("qwen3_5_moe"))
        work = functools.partial(_inspect_and_run, source, options, runs=choices.one_in(2))
        return _accepted(lambda: anyio.run(work), scratch)

    yield check


@contextlib.contextmanager
def sidecar(scratch):
    folder = shutil.copytree(TESTS / "sidecar/format_1", scratch / "model")
    checkpoint = open_checkpoint(folder)
    program, path = bind(describe(checkpoint, None), checkpoint), scratch / "sidecar"
    samples = [writing.split_safetensors(each.read_bytes()) for each in folder.glob("moe-sdk/*")]
    samples.sort(key=lambda sample: sample[0]["__metadata__"]["encoding"])
    words = ["lossless", "mxfp4", "q8_0", "1", "2", "[]", *samples[0][0]["__metadata__"]]

    def read():
        opened = open_sidecar(program, path)
        assert opened.program.files == [*program.files, path]
        _assert_within_their_files(opened.program.tensors.values())
        anyio.run(opened.verify, None)

    def check(choices):
        entries, data = choices.of(samples)
        entries = json.loads(json.dumps(entries))
        choices.edits(entries["__metadata__"], words, most=1)
        choices.edits(entries, words, most=1)
        path.write_bytes(choices.damaged(writing.safetensors_header(entries)) + data)
        return _accepted(read, path)

    yield check


def signed(metadata, parts):
    """A saved session with the right checksums, as docs/sessions.md specifies them."""
    metadata = metadata | {"state_sha256": hashlib.sha256(parts["state"]).hexdigest()}
    keys = ("format", "version", "weights", "state_key", "state_sha256")
    digest = hashlib.sha256("\n".join(metadata[key] for key in keys).encode())
    for name in ("tokens", "outline", "record"):
        digest.update(hashlib.sha256(parts[name]).digest())
    entries, _ = writing.safetensors_entries(
        {
            name: ["U8", len(part)] if name in ("record", "state") else ["I32", len(part) // 4]
            for name, part in parts.items()
        }
    )
    entries["__metadata__"] = metadata | {"sha256": digest.hexdigest()}
    return entries, b"".join(parts.values())


def saved_parts(path):
    entries, data = writing.split_safetensors(path.read_bytes())
    metadata = entries.pop("__metadata__")
    return metadata, {name: data[slice(*each["data_offsets"])] for name, each in entries.items()}


async def restore_and_use(model, path):
    """What a restored session is asked to do may fail, but only as any session's calls can."""
    with anyio.fail_after(SECONDS):
        session = await model.restore(path)
        try:
            assert session.fork().messages == session.messages
            await session.save(path)
            again = await model.restore(path)
            assert (again.tokens, again.messages) == (session.tokens, session.messages)
            with contextlib.suppress(moe_sdk.MoeError, ValueError):
                again.rewind(len(again.tokens) - 1)
                await again.generate(max_tokens=1)
            for prompt in (None, "Hi"):
                with contextlib.suppress(moe_sdk.MoeError, ValueError):
                    await session.generate(prompt, max_tokens=2)
        finally:
            session.close()


@contextlib.contextmanager
def session(scratch):
    stored, path, samples = TESTS / "sessions/format_1", scratch / "saved", []
    words = _words(Path(moe_sdk.__file__).with_name("_saved"))

    async def renewed(model, sample):
        """With state that this build can use, and with edits that have not been tokenized."""
        restored = await model.restore(sample)
        await restored.generate(max_tokens=2)
        restored.append("a")
        await restored.save(path)
        return saved_parts(path)

    def check(choices):
        model, metadata, parts = choices.of(samples)
        record = json.loads(parts["record"])
        choices.edits(record, words)
        parts = parts | {"record": json.dumps(record).encode()}
        if choices.one_in(3):
            name = choices.of(list(parts))
            content = choices.damaged(parts[name])
            parts[name] = content if name == "record" else content[: len(content) // 4 * 4]
        entries, data = signed(metadata, parts)
        if choices.one_in(8):
            choices.edits(entries, words)
        path.write_bytes(writing.safetensors_header(entries) + data)
        errors = (moe_sdk.SnapshotError, moe_sdk.ContextOverflowError)
        return _accepted(lambda: portal.call(restore_and_use, model, path), path, errors)

    with anyio.from_thread.start_blocking_portal() as portal, contextlib.ExitStack() as models:
        for folder, names in {"model": ["chat", "raw"], "agent_model": ["agent"]}.items():
            loading = moe_sdk.load(stored / folder, threads=1, memory="128MiB")
            model = models.enter_context(portal.wrap_async_context_manager(loading))
            for sample in (stored / f"{name}.safetensors" for name in names):
                samples.append((model, *saved_parts(sample)))
                samples.append((model, *portal.call(renewed, model, sample)))
        yield check


@contextlib.contextmanager
def prefix_cache(scratch):
    """No error is allowed here: whatever became of the files, the reply is the same."""
    families.save_official("deepseek_v4", scratch / "model")  # it has every kind of piece
    ids, folder = families.text_ids(300), scratch / "moe-sdk-prefixes"

    async def reply(model):
        session = raw_session(model, ids)
        tokens = await answer(session, count=2)
        session.close()
        model._loaded.memory.evict_unused()
        await model._loaded.memory.finish_writes()
        return bits(tokens), session.stats().evaluated_tokens

    def check(choices):
        shutil.rmtree(folder)
        folder.mkdir()
        found = dict(sound)
        while choices.one_in(2) and found:
            content = found.pop(name := choices.of(sorted(found)))
            other = choices.of(list(sound.values()))
            damaged = choices.damaged(content)
            found[choices.of([name] * 3 + ["partial", "size", "1-x", "²-"])] = choices.of(
                [damaged, damaged, other, content[:-1], content + b"0", bytes(len(content)), b""]
            )
        for name, content in found.items():
            (folder / name).write_bytes(content)
        tokens, evaluated = portal.call(reply, model)
        assert tokens == expected
        return evaluated == 1

    loading = moe_sdk.load(scratch / "model", threads=1, memory="128MiB", prefix_cache=scratch)
    with (
        anyio.from_thread.start_blocking_portal() as portal,
        portal.wrap_async_context_manager(loading) as model,
    ):
        expected, _ = portal.call(reply, model)
        sound = {file.name: file.read_bytes() for file in folder.iterdir()}
        yield check


@contextlib.contextmanager
def markup(scratch):
    """A damaged reply reads the same however it is split, and a valid call has its types."""
    assets = {name: calls.assets_of(name, scratch / name) for name in chats.MARKUPS}

    def check(choices):
        name = choices.of(list(assets))
        text = choices.of(["", "<think>", "So `", "```\n", "> "]) + calls.damaged_call(
            name, choices
        )
        text += choices.of(["", calls.damaged_call(name, choices), "` then", "</think>Hi"])
        tokens = chats.script_tokens(name, text)
        whole = calls.parsed(assets[name], [tokens])
        assert whole == calls.parsed(assets[name], [[token] for token in tokens])
        valid = [call for call in whole.calls if call.arguments is not None]
        for call in valid:
            calls.assert_has_its_types(call)
        return bool(valid)

    yield check


_ALL = (gguf, safetensors, config, sidecar, session, prefix_cache, markup)
TARGETS = {target.__name__: target for target in _ALL}
