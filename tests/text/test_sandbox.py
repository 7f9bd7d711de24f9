"""A chat template cannot take much time or memory, and a sound one renders as in transformers."""

import contextlib
from datetime import datetime
from pathlib import Path

import pytest

import moe_sdk
from moe_sdk._base import limits
from moe_sdk._text import sandbox
from moe_sdk._text.template import _raise_exception
from tests.support import reference, tiny
from tests.support.refusals import past
from tests.support.tools import NOW, RUN

FILE, MIB = Path("chat_template.jinja"), 1 << 20
FUNCTIONS = {"raise_exception": _raise_exception, "strftime_now": datetime(2026, 1, 2).strftime}
CHAT = {"messages": [{"role": "user", "content": " Hi, <é>\nthere "}], "tools": [RUN]}


def render(source, variables=CHAT):
    return sandbox.Template(FILE, source).render(variables | FUNCTIONS)


def growing(start, step):
    """Does `step` to `ns.x` again and again."""
    return (
        f"{{% set ns = namespace(x={start}) %}}"
        f"{{% for _ in range(9999) %}}{{% set ns.x = {step} %}}{{% endfor %}}"
    )


def kept(expression):
    return f"{{% set x = {expression} %}}"


ALWAYS = "{% for a in range(9999) %}{% for b in range(9999) %}BODY{% endfor %}{% endfor %}"
TOO_LARGE = [
    *map(
        kept,
        [
            "'a' * 10**10",
            "10**9 * [0]",
            "'a' | center(10**10)",
            "'a'.zfill(10**10)",
            "('a\n' * 9999) | indent(width=99999)",
            "('\t' * 9999).expandtabs(99999)",
            "('a' * 99999) | replace(new='b' * 99999, old='a')",
            "('a' * 99999).replace('', 'b' * 99999)",
            "range(9999) | join('a' * 99999)",
            "('a' * 99999).join(range(9999) | map('string'))",
            "'%9999999999d' % 1",
            "'%*d' | format(10**9, 1)",
            "'{:{}}'.format(1, 10**10)",
            "('{0}' * 9999).format('a' * 99999)",
            "[0] | batch(10**9, 0) | list",
            "[0] | slice(10**9) | list",
            "[[[0]]] | tojson(indent=10**9)",
            "range(9999) | map('center', 99999) | list",
            "dict.fromkeys(range(9999), 'a' * 99999) | string",
            "strftime_now('%999999Y' * 9999)",
        ],
    ),
    growing("'a'", "ns.x + ns.x"),
    growing("'a'", "ns.x ~ ns.x"),
    growing("[0]", "[ns.x, ns.x]"),
    growing("{}", "{'a': ns.x, 'b': ns.x}"),
    growing("'\"'", "ns.x | tojson"),
    ALWAYS.replace("BODY", "a" * 999),
]
TOO_MUCH_AT_ONCE = [
    "{% set x %}" + ALWAYS.replace("BODY", "a" * 999) + "{% endset %}",
    "{% macro m() %}" + ALWAYS.replace("BODY", "{{ 'a' * 999 }}") + "{% endmacro %}{{ m() }}",
    "{% set ns = namespace(x=0) %}{% for _ in range(9999) %}{% set link = namespace() %}"
    "{% set link.next, link.text = ns.x, 'a' * 99999 %}{% set ns.x = link %}{% endfor %}",
    growing("()", "(ns.x,)"),
]
TOO_SLOW = [
    ALWAYS.replace("BODY", ""),
    "{% for a in range(9999) %}{% for b in range(9999) if false %}{% endfor %}{% endfor %}",
    "{% macro m(n) %}{% if n %}{% if m(n-1) or m(n-1) %}{% endif %}{% endif %}{% endmacro %}"
    "{{ m(60) }}",
    kept("'a' * 999999") + ALWAYS.replace("BODY", "{% if 'b' in x %}{% endif %}"),
    kept("([[0]] * 9999) | sum(start=[])"),
    kept("('a' * 99999) | wordwrap(1)"),
]
TOO_DEEP = [
    "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}",
    "{% for a in [0] recursive %}{{ loop([0]) }}{% endfor %}",
]
TOO_MANY_BITS = [
    kept("9 ** (9 ** 9)"),
    kept("9" * 30),
    kept("1 | round(10**9, 'ceil')"),
    growing("3", "ns.x * ns.x"),
]
REFUSED = {
    limits.TEMPLATE_VALUE: TOO_LARGE,
    limits.TEMPLATE_HELD: TOO_MUCH_AT_ONCE,
    limits.TEMPLATE_STEPS: TOO_SLOW,
    limits.TEMPLATE_CALLS: TOO_DEEP,
    limits.TEMPLATE_INTEGER: TOO_MANY_BITS,
    limits.TEMPLATE_LENGTH: ["a" * (limits.TEMPLATE_LENGTH.most + 1)],
    limits.TEMPLATE_NODES: [kept("[" + "--------a," * (limits.TEMPLATE_NODES.most // 8) + "]")],
}


@pytest.mark.parametrize(
    ("limit", "source"),
    [
        pytest.param(limit, source, id=f"{limit.unit[:16]} {number}")
        for limit, sources in REFUSED.items()
        for number, source in enumerate(sources)
    ],
)
def test_a_template_is_stopped_at_its_limit(monkeypatch, limit, source):
    if limit is limits.TEMPLATE_STEPS:  # tracing memory slows each step
        monkeypatch.setattr(limits, "TEMPLATE_STEPS", limits.Limit(10_000, limit.unit))
    with past(limit, 32 * MIB):
        render(source, {})


@pytest.mark.anyio
async def test_an_endless_template_fails_its_chat_and_nothing_else(spare_folder):
    tiny.write_tokenizer(spare_folder, ALWAYS.replace("BODY", ""))
    async with moe_sdk.load(spare_folder) as model:
        with pytest.raises(moe_sdk.ModelFileError, match=r"tokenizer_config\.json: is over the"):
            await model.session().generate("Hi")
        session = model.session()
        session.append("Hi")
        assert len((await session.generate(max_tokens=2, ignore_eos=True)).tokens) == 2


@pytest.mark.parametrize("source", ["(" * 999, "-" * 999 + "1", "1" + "|abs" * 999, "'\udc80'"])
def test_a_template_that_python_cannot_compile_is_called_broken(source):
    with pytest.raises(moe_sdk.ModelFileError, match=f"{FILE}: .*(broken|UTF-8)"):
        render("{{" + source + "}}")


@pytest.mark.parametrize(
    "source",
    [
        "{% set c = messages[0].content %}{{ c.strip().split(',')[::-1] | join('|') | upper }}"
        "{{ c | trim | replace('i', 'ii') | indent(2, true) }}{{ c[1:3] ~ 7 % 4 ~ none }}",
        "{{ '%s=%5.2f' % ('a', 2) }}{{ '{}:{n:>4}'.format(1, n='b') }}{{ '%d' | format(2**10) }}",
        "{{ tools | tojson }}{{ tools | tojson(indent=2, sort_keys=true) }}{{ tools[0] }}",
        "{{ messages | selectattr('role', 'in', ['user']) | map(attribute='role') | list }}"
        "{{ messages | rejectattr('absent') | first }}{{ ', '.join(messages[0].keys()) }}",
        "{% for k, v in messages[0] | dictsort if k != 'a' %}{{ loop.index }}{{ loop.cycle(k, v) }}"
        "{% if loop.last %}{% break %}{% endif %}{% else %}none{% endfor %}",
        "{% for a in [[1, [2]], 3] recursive %}{{ loop(a) if a is iterable else a }}{% endfor %}",
        "{% macro m(a, b=2) %}{{ a + b }}{{ caller(a) }}{% endmacro %}"
        "{% call(x) m(1) %}<{{ x }}>{% endcall %}{% filter upper %}a{{ 'b' }}{% endfilter %}",
        "{% set ns = namespace(a=[]) %}{% set ns.a = ns.a + [1] %}{% set b | trim %} {{ ns.a }}"
        "{% endset %}{{ b }}{{ 1 < 2 <= 2 }}{{ absent }}{{ absent | default('d') }}",
        "{% autoescape true %}{{ messages[0].content ~ ('<' | safe) }}{% endautoescape %}",
    ],
)
@pytest.mark.reference
def test_metering_changes_no_output(source):
    assert render(source) == reference.template(source).render(CHAT)


def long_chat(rounds, characters):
    messages = [{"role": "system", "content": "Be brief."}]
    for number in range(rounds):
        text, call_id = ('é "a" <b>\n' * characters)[:characters], f"{number:09}"
        function = {"name": "run", "arguments": {"command": text, "seconds": number}}
        call = {"id": call_id, "type": "function", "function": function}
        messages += [
            {"role": "user", "content": text},
            {"role": "assistant", "content": "", "reasoning_content": text, "tool_calls": [call]},
            {"role": "tool", "name": "run", "tool_call_id": call_id, "content": text},
            {"role": "assistant", "content": text},
        ]
    return {
        "messages": [*messages, {"role": "user", "content": "Go"}],
        "tools": [RUN, NOW],
        "add_generation_prompt": True,
        "bos_token": "<s>",
        "eos_token": "</s>",
    }


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}{% for other in messages %}"
        "{% if other.role == m.role %}{% endif %}{% endfor %}{{ m.content }}{% endfor %}",
        "{% set ns = namespace(out='') %}{% for m in messages %}"
        "{% set ns.out = ns.out + m.role + m | tojson %}{% endfor %}{{ ns.out }}",
        "{{ (messages | tojson).replace('a marker' * 99, '') | replace(new='', old='b' * 999) }}",
    ],
    ids=["searching the chat for each message", "copying the output for each message", "deleting"],
)
@pytest.mark.reference
def test_the_limits_grow_with_the_chat(source):
    chat = long_chat(100, 4000)
    expected = reference.template(source).render(chat)
    assert len(expected) > limits.TEMPLATE_VALUE.most
    assert render(source, chat) == expected


@pytest.mark.converter
@pytest.mark.reference
def test_no_real_template_meets_a_limit(peer_source):
    chats, compared = [long_chat(0, 0), long_chat(50, 5), long_chat(2, 400_000)], 0
    for file in sorted(peer_source.glob("models/templates/*.jinja")):
        source, expected = file.read_text(), []
        # Some need llama.cpp's own filters, or messages of another form.
        with contextlib.suppress(Exception):
            for chat in chats:
                expected.append(reference.template(source).render(chat | FUNCTIONS))
        ours = expected and sandbox.Template(file, source)
        for chat, text in zip(chats, expected, strict=False):
            assert ours.render(chat | FUNCTIONS) == text, file.name
            compared += 1
    assert compared >= 150


def test_a_namespaces_list_is_a_queue_that_changes_no_value_in_place(tmp_path):
    source = (
        "{% set ns = namespace(ids=given) %}{% for n in range(500) %}"
        "{% set _ = ns.ids.append('functions.run:' ~ n) %}{% endfor %}"
        "{% for n in range(3) %}{% set id = ns.ids.pop(0) %}{{ id }} {% endfor %}"
        "{{ ns.ids | length }} {{ given }}"
    )
    text = sandbox.Template(tmp_path, source).render({"given": ["a"]})
    assert text == "a functions.run:0 functions.run:1 498 ['a']"
