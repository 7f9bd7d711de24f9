"""Tokenizers and chat templates, against transformers."""

import json

import anyio
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import moe_sdk
from moe_sdk._checkpoints.files import read_object
from moe_sdk._text.gguf_tokenizer import PRE_TOKENIZERS, splitting, tokenizer_spec
from moe_sdk._text.reader import VisibleText
from moe_sdk._text.tokenizer import Tokenizer
from tests.support import reference, tiny

pytestmark = pytest.mark.anyio

MESSAGES = [
    {"role": "system", "content": "the <b>'thing'</b>", "data": {"z": "é<", "a": [1, None]}},
    {"role": "user", "content": " in 日本\n\n"},
]


TEXTS = st.lists(st.text() | st.sampled_from([" the", "<|end|>", "END"])).map("".join)


@pytest.fixture(scope="module")
def ours(folder):
    file = folder / "tokenizer.json"
    return Tokenizer(file, read_object(file), tiny.VOCABULARY)


@pytest.fixture(scope="module")
def theirs(folder):
    return reference.tokenizer(folder)


@given(TEXTS)
def test_text_decodes_to_itself(ours, text):
    assert ours.decode(anyio.run(ours.encode, text)) == text


@pytest.mark.reference
@given(TEXTS)
def test_text_encodes_as_in_transformers(ours, theirs, text):
    expected = theirs.encode(text, add_special_tokens=False, split_special_tokens=True)
    assert anyio.run(ours.encode, text) == expected


async def prompt_of(folder, messages):
    async with moe_sdk.load(folder) as model:
        session = model.session()
        session.set_messages(messages)
        await session.prefill()
        return session.tokens


@pytest.mark.reference
@pytest.mark.parametrize(
    "template",
    [
        tiny.TEMPLATE,
        "{{ messages | tojson }}{{ messages[0].data | tojson(indent=2) }}{{ eos_token }}",
        "  {% for message in messages %}\n  {% if loop.index > 1 %}{% break %}{% endif %}\n"
        "{% generation %}{{ message.content | trim }}{% endgeneration %}\n{% endfor %}\n"
        "{{ strftime_now('%Y') | length }}{% if tools is none %}no tools{% endif %}",
    ],
)
async def test_a_chat_renders_as_in_transformers(spare_folder, template):
    tiny.write_tokenizer(spare_folder, template)
    theirs = reference.tokenizer(spare_folder)
    expected = theirs.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert await prompt_of(spare_folder, MESSAGES) == expected


@pytest.mark.converter
@pytest.mark.reference
@pytest.mark.parametrize(
    "name", ["openai-gpt-oss-120b", "Qwen-Qwen3-0.6B", "Qwen3.5-4B", "deepseek-ai-DeepSeek-V4"]
)
async def test_a_familys_own_template_renders_as_in_transformers(spare_folder, peer_source, name):
    template = (peer_source / f"models/templates/{name}.jinja").read_text()
    await test_a_chat_renders_as_in_transformers(spare_folder, template)


async def test_a_template_file_wins_over_the_config(spare_folder):
    (spare_folder / "chat_template.jinja").write_text("file")
    assert await prompt_of(spare_folder, MESSAGES) == list(b"file")


@pytest.mark.parametrize(
    ("template", "error", "cause"),
    [
        (None, moe_sdk.UnsupportedModelError, "has no chat template"),
        ("{% for %}", moe_sdk.ModelFileError, "tokenizer_config.json: the chat template is broken"),
        ("{{ messages.__class__.__mro__ }}", moe_sdk.ModelFileError, "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", ValueError, "roles must alternate"),
    ],
)
async def test_a_template_that_cannot_render_says_why(spare_folder, template, error, cause):
    tiny.write_tokenizer(spare_folder, template)
    with pytest.raises(error, match=cause):
        await prompt_of(spare_folder, MESSAGES)


async def test_a_tokenizer_that_the_library_rejects_is_named(spare_folder):
    file = spare_folder / "tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"model": {"type": "BPE"}}))
    with pytest.raises(moe_sdk.ModelFileError, match=r"tokenizer\.json: does not hold a usable"):
        await prompt_of(spare_folder, MESSAGES)


@pytest.fixture
async def sentence_piece_model(tmp_path):
    pieces = {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0, "ab": -2.0, "bc": -1.0, "▁a": -3.0}

    def replace_tokenizer(writer):
        for key in ("model", "tokens", "token_type"):
            del writer.kv_data[0][f"tokenizer.ggml.{key}"]
        writer.add_tokenizer_model("llama")
        writer.add_token_list([f"<0x{byte:02X}>" for byte in range(256)] + list(pieces))
        writer.add_token_scores([0.0] * 256 + list(pieces.values()))
        writer.add_token_types([6] * 256 + [1] * len(pieces))

    file = tiny.save_gguf(tiny.llama(), tmp_path / "model.gguf", edit=replace_tokenizer)
    async with moe_sdk.load(file) as model:
        yield model


async def test_sentence_pieces_merge_by_score_and_fall_back_to_bytes(sentence_piece_model):
    ids = await sentence_piece_model.tokenizer.encode("abc é")
    assert ids == [262, 261, 256, *"é".encode()]
    assert sentence_piece_model.tokenizer.decode(ids) == "abc é"


async def test_only_the_first_appended_text_gets_a_leading_space(sentence_piece_model):
    session = sentence_piece_model.session()
    session.append("a")
    session.append("ab")
    await session.prefill()
    session.append("c a")
    await session.prefill()
    assert session.tokens == [262, 260, 259, 262]


def test_an_unknown_pre_tokenizer_is_refused_and_not_guessed(tmp_path):
    metadata = {"model": "gpt2", "pre": "novel", "tokens": ["a"], "token_type": [1]}
    with pytest.raises(moe_sdk.UnsupportedModelError, match="pre-tokenizer 'novel'"):
        tokenizer_spec(tmp_path, {f"tokenizer.ggml.{k}": v for k, v in metadata.items()}, None)


@pytest.mark.parametrize(
    ("name", "pieces"),
    [
        ("gpt-4o", ["HTMLParser", " isn't", " camel", "Case", " ", "123", "45", "+/\n", " ", " É"]),
        ("deepseek-v3", ["a", ".txt", " ", "123", "45", "日本語の", " b", " +=\n", "It", "'s"]),
        ("deepseek-llm", ["Stra", "ß", "e", " ω", "աբ", "1", "2", "\n", "日本", " +=", "  "]),
    ],
)
def test_a_pre_tokenizer_cuts_words_where_its_model_does(name, pieces):
    spec = splitting(PRE_TOKENIZERS[name])
    model = {"type": "BPE", "vocab": {}, "merges": []}
    library = tokenizers.Tokenizer.from_str(json.dumps({"pre_tokenizer": spec, "model": model}))
    text = "".join(pieces)
    assert [text[a:b] for _, (a, b) in library.pre_tokenizer.pre_tokenize_str(text)] == pieces


words = st.text("abé😀", min_size=1, max_size=4)


@given(st.text("abé😀", max_size=12), st.lists(words, max_size=3), st.sets(st.integers(0, 12)))
def test_visible_text_does_not_depend_on_where_tokens_end(text, stops, cuts):
    end = next((n for n in range(len(text) + 1) if text[:n].endswith(tuple(stops))), None)
    expected = text
    if end is not None:
        expected = text[: end - max(len(stop) for stop in stops if text[:end].endswith(stop))]

    visible, shown = VisibleText(), ""
    for start, stop in zip([0, *sorted(cuts)], [*sorted(cuts), None], strict=True):
        shown += visible.feed(text[start:stop], stops)
    assert shown + visible.flush() == expected
