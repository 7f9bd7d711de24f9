"""A bot with a conversation in each of many channels, and a stop button.

python examples/chat_bot.py [MODEL]

The channels share steps and their system prompt by themselves. Scripted users stand in for a chat
service, and printing for its messages.
"""

import sys
from collections import defaultdict

import anyio

import moe_sdk

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
SYSTEM = "You are the helpful bot of a community for people who cook. Answer in a few sentences."
TOPICS = ["bread", "rice", "soup", "knives", "spices", "pasta", "pickles", "tea"]


class Bot:
    def __init__(self, model: moe_sdk.Model) -> None:
        self.sessions: defaultdict[str, moe_sdk.Session] = defaultdict(
            lambda: model.session(system=SYSTEM)
        )
        self._locks: defaultdict[str, anyio.Lock] = defaultdict(anyio.Lock)

    async def on_message(self, channel: str, text: str | None) -> None:
        """Without `text`, it goes on with a reply that was stopped."""
        async with self._locks[channel]:  # a session takes one message at a time
            pieces = [t.text async for t in self.sessions[channel].stream(text, max_tokens=48)]
            print(f"#{channel}: {''.join(pieces)!r}")

    def on_stop_button(self, channel: str) -> None:
        self.sessions[channel].stop()


async def curious_user(bot: Bot, topic: str) -> None:
    await bot.on_message(topic, f"Give me one tip about {topic}.")
    await bot.on_message(topic, "Why?")


async def impatient_user(bot: Bot) -> None:
    session = bot.sessions["stories"]
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(bot.on_message, "stories", "Tell me a long story about an onion.")
        while not (reply := session.reply) or not (reply.tokens[8:] or reply.finish_reason):
            await anyio.sleep(0.01)
        print("#stories: [stop]")
        bot.on_stop_button("stories")
    print("#stories: [continue]")
    await bot.on_message("stories", None)


async def main(source: str) -> None:
    async with moe_sdk.load(source, memory="4GiB") as model:
        bot = Bot(model)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(impatient_user, bot)
            for topic in TOPICS:
                tasks.start_soon(curious_user, bot, topic)
        stats = [session.stats() for session in bot.sessions.values()]
        print(
            f"{sum(each.generated_tokens for each in stats)} tokens in {model.stats().steps} "
            f"steps; of the prompts, {sum(each.evaluated_tokens for each in stats)} tokens were "
            f"evaluated and {sum(each.reused_tokens for each in stats)} reused"
        )


if __name__ == "__main__":
    anyio.run(main, sys.argv[1] if len(sys.argv) > 1 else MODEL)
