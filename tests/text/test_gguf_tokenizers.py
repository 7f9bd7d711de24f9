"""Tokenizers that are rebuilt from a GGUF, against their publishers' patterns and real vectors."""

import json
import random
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import tokenizers

import moe_sdk
from moe_adapters import markups
from moe_sdk import ir
from moe_sdk._checkpoints.source import open_checkpoint
from moe_sdk._guidance.grammars import Grammars
from moe_sdk._guidance.matcher import allows
from moe_sdk._text.assets import read_assets
from moe_sdk._text.gguf_tokenizer import PRE_TOKENIZERS, splitting
from moe_sdk._text.markup.protocol import Wanted
from tests.support import calls, chats, tiny
from tests.text.test_tokenizer_forms import TEXTS

pytestmark = pytest.mark.anyio

ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
CL100K = ENDING + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + SPACES
CASED = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}@]*[\p{Ll}\p{Lm}\p{Lo}\p{M}@]+#"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}@]+[\p{Ll}\p{Lm}\p{Lo}\p{M}@]*#"
)
TEKKEN = CASED.replace("@", "").replace("#", "") + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + SPACES
PATTERNS = {
    **dict.fromkeys(("glm4", "glm5", "dbrx"), CL100K),
    **dict.fromkeys(("tekken", "pixtral"), TEKKEN),
    "minimax-m2": CASED.replace("@", "").replace("#", ENDING + "?")
    + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*"
    + SPACES,
    "kimi-k2": r"[\p{Han}]+|"
    + CASED.replace("@", r"&&[^\p{Han}]").replace("#", ENDING + "?")
    + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    + SPACES,
}


@pytest.mark.reference
@pytest.mark.parametrize("name", PATTERNS)
def test_words_are_cut_as_by_the_publishers_pattern(name):
    import regex  # comes with transformers

    model = {"type": "BPE", "vocab": {}, "merges": []}
    spec = {"pre_tokenizer": splitting(PRE_TOKENIZERS[name]), "model": model}
    ours = tokenizers.Tokenizer.from_str(json.dumps(spec)).pre_tokenizer
    for text in [*TEXTS, "a日本語のb HTMLParser's 12345+/\n/"]:
        pieces = [text[a:b] for _, (a, b) in ours.pre_tokenize_str(text)]
        assert pieces == regex.findall(PATTERNS[name], text, regex.V1)


async def test_an_adapter_can_state_a_pre_tokenizer(tmp_path):
    def rename(writer):
        del writer.kv_data[0]["tokenizer.ggml.pre"]
        writer.add_tokenizer_pre("novel")

    def load(*patterns):
        chat = ir.ChatFormat(gguf_pre_tokenizer=ir.PreTokenizer(patterns=patterns))
        return moe_sdk.load(file, adapter=chats.LlamaWith(chat))

    file = tiny.save_gguf(tiny.llama(), tmp_path / "model.gguf", edit=rename)
    for pattern, count in ((r"\w+", 1), (r"\w", 3)):
        async with load(pattern) as model:
            assert len(await model.tokenizer.encode("the")) == count
    with pytest.raises(moe_sdk.ModelFileError, match="usable tokenizer"):
        async with load("("):
            pass


@pytest.fixture(scope="module", params=["gemma-4", "llama-spm"])
def real(request, peer_source):
    """Mixtral's vocabulary is of the same kind as Llama 2's."""
    file = peer_source / f"models/ggml-vocab-{request.param}.gguf"
    checkpoint = open_checkpoint(file)
    chat = markups.GEMMA4 if request.param == "gemma-4" else markups.MISTRAL
    model = SimpleNamespace(
        vocabulary_size=len(checkpoint.settings["tokenizer.ggml.tokens"]),
        chat=replace(chat, renderer=lambda **_: ""),
    )
    return file, read_assets(checkpoint, model)


@pytest.mark.converter
async def test_real_vocabularies_give_their_vectors_and_stream_them_back(real):
    file, assets = real
    texts = file.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    vectors = file.with_suffix(".gguf.out").read_text().split("\n")
    assert len(texts) > 40
    for text, vector in zip(texts, vectors, strict=False):
        tokens = await assets.tokenizer.encode(text)
        assert tokens == [*map(int, vector.split())], text
        assert calls.parsed(assets, [[each] for each in tokens], "none").text == text


@pytest.mark.converter
async def test_text_never_merges_into_a_control_token_or_a_byte(real):
    tokenizer = real[1].tokenizer
    for text in [*map(tokenizer._added.get, tokenizer._control_set), "<0x41>", "\U00010fff"]:
        tokens = await tokenizer.encode(text)
        assert not tokenizer._control_set.intersection(tokens)
        assert tokenizer.decode(tokens) == text


@pytest.mark.converter
async def test_grammars_work_with_real_vocabularies(real):
    assets, chance = real[1], random.Random(0)
    grammars, pattern = Grammars(assets, None), " [a-z]{3} \U00010fff\n"
    matcher, tokens = await grammars.matcher(Wanted(answer=pattern), is_chat=False), []
    while not allows(mask := matcher.mask(), min(assets.stop_tokens)):
        first = chance.randrange(len(mask))
        byte = next(at % len(mask) for at in range(first, 2 * len(mask)) if mask[at % len(mask)])
        tokens.append(8 * byte + mask[byte].bit_length() - 1)
        matcher.advance(tokens[-1:])
    assert re.fullmatch(pattern, b"".join(map(assets.tokenizer.token_bytes, tokens)).decode())
    if "gemma" in real[0].name:
        text = '<|channel>thought\nHm<channel|><|tool_call>call:act{count:3,tags:[<|"|>a b<|"|>],'
        text += 'text:<|"|>"\U00010fff"\n<|"|>}<tool_call|>'
        matcher = await grammars.matcher(calls.wanted("act"), is_chat=True)
        for token in (tokens := assets.tokenizer._encode_markup(text)):
            assert allows(matcher.mask(), token), assets.tokenizer.decode([token])
            matcher.advance([token])
        read = calls.parsed(assets, [tokens], "act")
        assert read.reasoning == "Hm"
        assert read.calls[0].arguments == {"count": 3, "tags": ["a b"], "text": '"\U00010fff"\n'}
