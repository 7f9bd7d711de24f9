"""What a checkpoint's settings say about text, as transformers and llama.cpp read them."""

import json

import pytest

import moe_sdk
from moe_sdk._text.gguf_tokenizer import adds_bos
from tests.support import chats, reference, tiny
from tests.support.tools import NOW

pytestmark = pytest.mark.anyio

STARTS = {
    "type": "TemplateProcessing",
    "single": [
        {"SpecialToken": {"id": "<|start|>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    ],
    "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 0}}],
    "special_tokens": {
        "<|start|>": {"id": "<|start|>", "ids": [tiny.START], "tokens": ["<|start|>"]}
    },
}


def update(file, **changes):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | changes))


async def tokens_after(source, *pieces):
    async with moe_sdk.load(source, threads=1) as model:
        session = model.session()
        for piece in pieces:
            session.append(piece)
        await session.prefill()
        return session.tokens


@pytest.mark.parametrize(("adds", "processor"), [(True, None), (None, STARTS), (True, STARTS)])
async def test_raw_text_begins_with_one_bos_and_ids_with_none(spare_folder, adds, processor):
    update(spare_folder / "tokenizer.json", post_processor=processor)
    update(spare_folder / "tokenizer_config.json", add_bos_token=adds, bos_token="<|start|>")
    assert await tokens_after(spare_folder, "a", "b") == [tiny.START, *b"ab"]
    assert await tokens_after(spare_folder, [97], "b") == [*b"ab"]


@pytest.mark.reference
@pytest.mark.parametrize("adds", [None, True, False])
async def test_the_post_processor_has_the_say_as_in_transformers(spare_folder, adds):
    update(spare_folder / "tokenizer.json", post_processor=STARTS)
    given = {} if adds is None else {"add_bos_token": adds}
    update(spare_folder / "tokenizer_config.json", bos_token="<|start|>", **given)
    assert await tokens_after(spare_folder, "a") == reference.tokenizer(spare_folder).encode("a")


@pytest.mark.parametrize(
    ("pre", "adds", "count"), [("gpt-2", True, 1), ("llama3", None, 1), ("llama-bpe", False, 0)]
)
async def test_a_gguf_says_it_or_its_tokenizer_implies_it(tmp_path, pre, adds, count):
    def edit(writer):
        writer.add_tokenizer_pre(pre)
        writer.add_bos_token_id(tiny.START)
        if adds is not None:
            writer.add_add_bos_token(adds)

    file = tiny.save_gguf(tiny.granite(), tmp_path / "model.gguf", edit=edit)
    assert await tokens_after(file, "a") == [tiny.START] * count + [97]


def test_gemma_4_gets_one_even_from_the_first_files_which_say_no():
    assert adds_bos({"tokenizer.ggml.model": "gemma4", "tokenizer.ggml.add_bos_token": False})


@pytest.mark.parametrize("place", ["list", "file"])
async def test_tools_get_their_own_template(tmp_path, place):
    chats.save_chat_model(tmp_path, "json")
    templates = {"default": "plain", "tool_use": "<tool_call>{{ tools | length }} tool_calls"}
    if place == "list":
        listed = [{"name": name, "template": text} for name, text in templates.items()]
        update(tmp_path / "tokenizer_config.json", chat_template=listed)
    else:
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(templates["tool_use"])
        (tmp_path / "chat_template.jinja").write_text(templates["default"])
    async with moe_sdk.load(tmp_path) as model:
        for tools, expected in (([], "plain"), ([NOW], "<tool_call>1 tool_calls")):
            session = model.session(tools=tools)
            session.add("user", "Go")
            await session.prefill()
            assert model.tokenizer.decode(session.tokens) == expected


@pytest.mark.parametrize("template", ["", " \n", "{# nothing #}"])
async def test_an_empty_template_is_named(spare_folder, template):
    (spare_folder / "chat_template.jinja").write_text(template)
    async with moe_sdk.load(spare_folder) as model:
        with pytest.raises(moe_sdk.ModelFileError, match=r"chat_template\.jinja: .* empty"):
            await model.session().generate("Hi")


async def test_a_token_that_only_the_settings_list_is_added(spare_folder):
    listed = {str(tiny.END + 1): {"content": "<note>", "special": False}}
    update(spare_folder / "tokenizer_config.json", added_tokens_decoder=listed)
    assert await tokens_after(spare_folder, "<note>") == [tiny.END + 1]


async def test_sampling_settings_are_applied_or_named(spare_folder, caplog):
    settings = {"suppress_tokens": [97], "typical_p": 0.5, "num_beams": 1}
    update(spare_folder / "generation_config.json", **settings)
    async with moe_sdk.load(spare_folder) as model:
        sampling = moe_sdk.Sampling(logit_bias={97: 90, 98: 50})
        assert (await model.session().generate("Hi", sampling=sampling, max_tokens=1)).text == "b"
    assert caplog.messages[-1].endswith("are not applied: typical_p")
