"""The frameworks get token counts and the context's size."""

import pytest

pytest.importorskip("langchain_core")
pytest.importorskip("pydantic_ai")

from langchain.agents import create_agent
from langchain.agents.middleware import SummarizationMiddleware
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, trim_messages
from pydantic_ai import Agent
from pydantic_ai.exceptions import UsageLimitExceeded
from pydantic_ai.usage import UsageLimits

from moe_sdk.integrations.langchain import ChatMoe
from moe_sdk.integrations.pydantic_ai import MoeModel
from moe_sdk.testing import scripted
from tests.support import chats

pytestmark = [pytest.mark.integrations, pytest.mark.anyio]

CHAT = [kind(f"Turn {number}. " * 5) for number in range(9) for kind in (HumanMessage, AIMessage)]


async def test_langchain_trims_to_the_real_prompts_size_even_on_the_models_loop():
    async with scripted(["Yes."], context_length=2048) as model:
        chat = ChatMoe(model)
        assert (chat.profile["max_input_tokens"], chat.get_token_ids("ab")) == (2048, [97, 98])
        kept = trim_messages(CHAT[:-1], max_tokens=300, token_counter=chat, start_on="human")
        count = chat.get_num_tokens_from_messages(kept)
        assert 200 < count <= 300
        assert (await chat.ainvoke(kept)).usage_metadata["input_tokens"] == count


def test_a_source_loads_when_its_context_is_asked_for_and_pieces_can_be_counted(tmp_path):
    template = (
        "{% if messages[-1].role != 'user' %}{{ raise_exception('no user') }}{% endif %}"
        + chats.MARKUPS["json"].template
    )
    chat = ChatMoe(chats.write_markup(chats.save_chat_model(tmp_path, "json"), "json", template))
    assert chat._host.loaded is None
    assert chat.profile.get("max_input_tokens") == chat._host.loaded.plan.context_length
    for kind in (SystemMessage, AIMessage):
        assert 100 < chat.get_num_tokens_from_messages([kind("x" * 100)]) < 150
    chat.close()


def test_the_summarizing_middleware_works_from_a_fraction_of_the_context():
    with scripted(["A summary.", "The answer."], context_length=16384) as model:
        chat = ChatMoe(model)
        summarize = SummarizationMiddleware(chat, trigger=("fraction", 0.01), keep=("messages", 1))
        result = create_agent(chat, middleware=[summarize]).invoke({"messages": CHAT[:-1]})
    assert "A summary." in result["messages"][0].text
    assert result["messages"][-1].text == "The answer."


async def test_pydantic_ai_counts_before_it_asks():
    async with scripted(["One.", "Two."]) as model:
        agent = Agent(MoeModel(model), instructions="Be brief.", tools=[chats.script_tokens])
        result = await agent.run("Hi")
        count = result.all_messages()[-1].usage.input_tokens

        def within(limit):
            return UsageLimits(input_tokens_limit=limit, count_tokens_before_request=True)

        with pytest.raises(UsageLimitExceeded):
            await agent.run("Hi", usage_limits=within(count - 1))
        assert (await agent.run("Hi", usage_limits=within(count))).output == "Two."
