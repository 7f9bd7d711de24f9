import io
import re
import signal

import pytest
import rich.console

import moe_sdk
from moe_sdk._cli.chat.screen import Meter, TerminalScreen

SEEDED = ("--seed", 5, "--temperature", 1, "--reasoning", "off")


def contents(record):
    return [message["content"] for message in record["messages"]]


@pytest.fixture
def prompts(monkeypatch):
    """The messages of each stream that was read."""
    seen, stream = [], moe_sdk.Session.stream

    def spy(session, *arguments, **keywords):
        if keywords:
            seen.append([message["content"] for message in session.messages])
        return stream(session, *arguments, **keywords)

    monkeypatch.setattr(moe_sdk.Session, "stream", spy)
    return seen


def test_each_line_gets_a_reply_that_sees_the_earlier_ones(chat, say, prompts, conversations):
    say("<think>\nhm\n</think>\n\nOne.", "Two.")
    done = chat(["\ufeffa\r", "", "b", "/quit", "c"], "--system", "S")
    assert (done.status, done.out) == (0, "One.\nTwo.\n")
    assert "hm\n" in done.err
    assert prompts == [["S", "a"], ["S", "a", "One.", "b"]]
    assert not conversations.exists()


def test_reasoning_can_be_hidden_and_shown(chat, say):
    say("<think>\nfirst\n</think>\n\nOne.", "<think>\nsecond\n</think>\n\nTwo.")
    done = chat(["a", "/reasoning show", "b"], "--hide-reasoning", "--no-stream")
    assert (done.out, "first" in done.err, "second" in done.err) == ("One.\nTwo.\n", False, True)


def test_control_characters_are_shown_as_pictures_and_saved_as_they_are(chat, say, saved):
    say("a\x1b]0;title\x07\u009b2J\r\n\tb")
    assert chat(["Hi", "/history"], "n").out.count("a␛]0;title␇\ufffd2J\n\tb\n") == 2
    assert contents(saved("n"))[1] == "a\x1b]0;title\x07\u009b2J\r\n\tb"


def test_blocks_and_slashes_can_be_sent(chat, say, saved):
    say("Ok")
    chat(['"""', "one", "", "  /quit", '"""', "//help", "/etc/hosts is empty", "// note"], "n")
    assert contents(saved("n"))[::2] == [
        "one\n\n  /quit",
        "/help",
        "/etc/hosts is empty",
        "// note",
    ]


def test_retry_undo_system_and_new_change_what_the_model_sees(chat, say, prompts):
    say("1", "2", "3", "4", "5")
    chat(["a", "b", "/retry", "/undo", "/system S", "c", "/new", "d"])
    assert prompts[1:] == [["a", "1", "b"], ["a", "1", "b"], ["S", "a", "1", "c"], ["d"]]


def test_edit_replaces_the_last_message_and_its_reply(chat, say, prompts, saved):
    say("1", "2", "3")
    assert chat(["a", "b", "/edit c  d"], "n").status == 0
    assert prompts[-1] == ["a", "1", "c  d"]
    assert contents(saved("n")) == ["a", "1", "c  d", "3"]


def test_an_edit_that_is_refused_loses_nothing(chat, say, saved):
    say("1")
    done = chat(["a", "/edit " + "x" * 300, "/edit"], "n", "--context-length", 256)
    assert ("too long" in done.err, "type it as /edit TEXT" in done.err) == (True, True)
    assert contents(saved("n")) == ["a", "1"]


def test_set_gives_the_reply_that_the_flags_give(chat):
    lines = ["/set seed=5", "/set parameter temperature 1", "/set --max-tokens 9", "/set Top_K 7"]
    flags = ("--seed", 5, "--temperature", 1, "--max-tokens", 9, "--top-k", 7)
    done = chat([*lines, "Hi"], "--reasoning", "off", "--temperature", 0)
    assert (done.status, done.out) == (0, chat(["Hi"], "--reasoning", "off", *flags).out)
    assert done.out != chat([*lines[2:], "Hi"], "--reasoning", "off", "--temperature", 0).out


def test_set_shows_the_values_in_effect(chat):
    shown = chat(["/set", "/set temperature default"], "--temperature", 0.25).err
    assert re.findall(r"temperature ([\d.]+)", shown) == ["0.25", "0.7"]


@pytest.mark.parametrize("name", ["owner/repo", "qwen3:8b", "model.gguf", "hf.co/o/r:Q4_K_M"])
def test_a_models_name_in_place_of_a_conversations_gets_a_hint(chat, name):
    assert f"moe-sdk chat --model {name}" in chat([], name).err


def test_a_plain_name_gets_no_hint(chat):
    assert "--model" not in chat([], "trip").err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("/edit more", "no message to edit"),
        ("/set temperature", "type it as /set NAME VALUE"),
        ("/set temprature 1", "did you mean temperature?"),
        ("/set temperature 0,5", "takes a number such as 1 or 0.5"),
        ("/set temperature nan", "temperature"),
        ("/set top_p 2", "top_p"),
        ("/set top_k 1.5", "top_k"),
        ("/set max_tokens 0", "max_tokens"),
        ("/open owner/repo", "moe-sdk chat --model owner/repo"),
        ("/rety", "did you mean /retry?"),
        ("/retry", "no message"),
        ("/resume", "no unfinished reply"),
        ("/undo", "nothing to undo"),
        ("/undo 3", "type it as /undo"),
        ("/open", "type it as /open NAME"),
        ("/open nothing", "no conversation named"),
        ("/save", "give it a name"),
        ("/compact", "no older turns"),
        ("/reasoning hard", "takes one of"),
        ("x" * 300, "too long for a context of 256"),
    ],
)
def test_the_chat_goes_on_after_an_error(chat, say, prompts, line, cause):
    say("Ok")
    done = chat([line, "Hi"], "--context-length", 256)
    assert (done.status, done.out, prompts) == (1, "Ok\n", [["Hi"]])
    assert cause in done.err


def test_a_reply_resumes_exactly_after_its_limit_and_after_a_restart(chat, saved):
    chat(["Hi"], "whole", *SEEDED, "--max-tokens", 24)
    assert saved("whole")["unfinished"]
    done = chat(["Hi", "/resume"], "parts", *SEEDED, "--max-tokens", 8)
    assert "/resume goes on" in done.err
    chat(["/resume"], "parts", "--temperature", 1, "--max-tokens", 8)
    assert saved("parts") == saved("whole")


def test_an_interrupt_ends_a_piped_chat_and_loses_nothing(chat, say, saved, monkeypatch):
    say("long " * 100)
    on_token = Meter.on_token

    def interrupt(meter):
        on_token(meter)
        if meter.tokens == 5:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(Meter, "on_token", interrupt)
        done = chat(["Hi", "never sent"], "n")
    assert (done.status, saved("n")["unfinished"]) == (130, True)
    assert contents(saved("n")) == ["Hi", done.out[:-1]]
    assert done.out[:-1] + chat(["/resume"], "n").out == "long " * 100 + "\n"


def test_metrics_count_hits_and_reads(chat, say):
    say("Twelve bytes")
    done = chat(["Hi"], "--metrics", "--experts", "on_demand")
    assert re.search(r"13 tokens · [\d.]+ tokens/s · \d+% Expert hits · [1-9]\d* MB read", done.err)


def test_a_full_context_is_compacted_and_the_transcript_stays_whole(chat, say, saved, prompts):
    say("Ok")
    messages = [f"{number} " + "x" * 100 for number in range(12)]
    done = chat([*messages, "/context"], "n", "--context-length", 1024)
    record = saved("n")
    assert (done.status, contents(record)[::2], record["summary"]) == (0, messages, "Ok")
    assert "are now a summary" in done.err
    first, *rest = contents(record)[record["summarized"] : -1]
    assert prompts[-1] == [f"(A summary of our conversation so far: Ok)\n\n{first}", *rest]
    summarized = "".join(each for prompt in prompts if "Summarize" in prompt[-1] for each in prompt)
    assert all(each in summarized for each in contents(record)[: record["summarized"]])
    assert re.search(r"context █+░+ \d+% \(\d+ of 1,024\)", done.out)


def test_a_conversation_too_long_for_the_context_is_summarized_in_parts(chat, say, saved, prompts):
    say("Ok")
    chat(["a" * 200, "b" * 200, "c" * 2000, "d" * 200], "n")
    prompts.clear()
    done = chat(["more"], "n", "--context-length", 700)
    assert (done.status, done.out, len(saved("n")["messages"])) == (0, "Ok\n", 10)
    read = "".join(each for prompt in prompts[:-1] for each in prompt)
    assert all(letter * 100 in read for letter in "abcd")


def test_a_retry_that_no_longer_fits_loses_nothing(chat, say, saved):
    say("Ok")
    chat(["x" * 400], "n")
    assert "too long" in chat(["/retry"], "n", "--context-length", 256).err
    assert contents(saved("n")) == ["x" * 400, "Ok"]


def test_compacting_by_hand_can_be_undone(chat, say, saved, prompts):
    say("1", "2", "3", "The gist.", "4")
    chat(["a", "b", "c", "/compact"], "n")
    assert (saved("n")["summary"], saved("n")["summarized"]) == ("The gist.", 4)
    chat(["/undo", "/undo", "d"], "n")
    assert prompts[-1] == ["a", "1", "d"]


def test_a_reply_that_fills_the_context_resumes_after_compaction(chat, say, saved):
    say("Ok", "y" * 400, "Gist", "y" * 400)
    done = chat(["x" * 400, "b", "/resume"], "n", "--context-length", 800, "--reasoning", "off")
    assert (done.status, "The context is full" in done.err) == (0, True)
    assert (contents(saved("n"))[-1], saved("n")["unfinished"]) == ("y" * 400, False)


@pytest.mark.parametrize("size", [1, 2, 3, 7, 100])
def test_a_terminal_gets_the_same_rows_however_the_text_arrives(size):
    console = rich.console.Console(file=io.StringIO(), width=10)
    screen, text = TerminalScreen(console), "abcd efghi jk lmnopqrstuvw\n\n    x 世界世界世"
    screen.write("[b]hm", "")
    for start in range(0, len(text), size):
        screen.write("", text[start : start + size])
    screen.end_reply()
    rows = [row.rstrip() for row in console.file.getvalue().splitlines()]
    assert rows == ["[b]hm", "", "abcd efghi", "jk", "lmnopqrstu", "vw", "", "    x", "世界世界世"]
