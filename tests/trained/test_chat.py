"""Real tokenizers and templates, and answers that make sense."""

import pytest

import moe_sdk
from moe_sdk._checkpoints.gguf import read_gguf
from moe_sdk._text.gguf_tokenizer import tokenizer_spec
from moe_sdk._text.tokenizer import Tokenizer
from tests.support.sessions import GREEDY

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(900)]  # with a download

WORDS = [
    [{"role": "user", "content": "Why is the sky blue?"}],
    [
        {"role": "system", "content": "Réponds en français. 日本語も 👩‍👩‍👧"},
        {"role": "user", "content": "def f(x):\n\treturn x  # it's\r\n\n\n   fine  "},
        {"role": "assistant", "content": " I'M sure."},
        {"role": "user", "content": ""},
    ],
]
NUMBERS = [[{"role": "user", "content": "Add   12345.678 and\n\n 9, then ½ of 2,000,000"}]]


def their_tokenizer(folder):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(folder)


async def check_prompts(source, folder, chats):
    theirs = their_tokenizer(folder)
    async with moe_sdk.load(source) as model:
        for messages in chats:
            session = model.session()
            session.set_messages(messages)
            await session.prefill()
            expected = theirs.apply_chat_template(messages, add_generation_prompt=True)
            assert session.tokens == expected["input_ids"]


async def check_an_answer(source, **options):
    async with moe_sdk.load(source, **options) as model:
        session = model.session(sampling=GREEDY)
        reply = await session.generate("What is the capital of France?", max_tokens=200)
        assert model.stats().device_error is None
    assert "Paris" in reply.text
    assert reply.finish_reason == "stop"


async def test_smollm_answers_when_loaded_by_name(smollm):
    await check_an_answer("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.mark.reference
async def test_smollms_prompts_are_those_of_transformers(smollm):
    # No numbers: its tokenizer.json splits digits, a step that transformers 5 drops.
    await check_prompts(smollm, smollm, WORDS)


@pytest.mark.granite
@pytest.mark.reference
async def test_granite_from_its_folder(granite):
    await check_prompts(granite, granite, WORDS + NUMBERS)
    await check_an_answer(granite)


@pytest.mark.peer
@pytest.mark.reference
async def test_granite_from_a_gguf(granite, peer):
    await check_prompts(peer / "models/granite-Q4_K_M.gguf", granite, WORDS + NUMBERS)
    await check_an_answer(peer / "models/granite-Q4_K_M.gguf")


@pytest.mark.granite
async def test_granite_on_a_vulkan_device(granite):
    await check_an_answer(granite, backend="vulkan")


@pytest.mark.granite
@pytest.mark.reference
async def test_granites_prompt_with_tools_is_that_of_transformers(granite):
    def get_temperature(city: str) -> int:
        """Gives a city's temperature now, in degrees Celsius."""

    async with moe_sdk.load(granite) as model:
        session = model.session(tools=[get_temperature])
        session.add("user", "How warm is it in Lisbon?")
        expected = their_tokenizer(granite).apply_chat_template(
            session.messages, session.tools, add_generation_prompt=True
        )
        await session.prefill()
        assert session.tokens == expected["input_ids"]


VOCABULARIES = "gpt-2 refact starcoder llama-bpe llama-spm qwen2 qwen35 deepseek-llm mpt"


@pytest.mark.converter
@pytest.mark.parametrize("name", VOCABULARIES.split())
async def test_gguf_vocabularies_give_the_peers_test_vectors(peer_source, name):
    file = peer_source / f"models/ggml-vocab-{name}.gguf"
    metadata = read_gguf(file).settings
    spec = tokenizer_spec(file, metadata, None)
    tokenizer = Tokenizer(file, spec, len(metadata["tokenizer.ggml.tokens"]))
    texts = file.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = file.with_suffix(".gguf.out").read_text().splitlines()
    assert len(lines) > 20
    for text, line in zip(texts[: len(lines)], lines, strict=True):
        assert await tokenizer.encode(text) == [int(token) for token in line.split()]
