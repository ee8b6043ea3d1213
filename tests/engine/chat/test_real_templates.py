"""Every family's real template: calls, thoughts and histories. The templates write the calls that are expected back."""

import json
import random
import re

import pytest
from layerline.engine.chat import sandbox
from layerline.engine.chat.expectation import Start
from layerline.engine.errors import RequestError
from layerline.engine.prepare import prepare
from layerline.engine.requests.request import Infill, Request

from support.replay import Forbidden, TextOnly, calls_of, model_with, prepared, real_template, replay, spelt, tool
from support.templates import CODER, GEMMA, GPT_OSS, LLAMA, MAGISTRAL, MUSE, OTHERS, QWEN3, QWEN35, WITH_CALLS
from support.vocabularies import VECTORS, needs_vectors

pytestmark = needs_vectors

TEXT, COUNT = {"type": "string"}, {"type": "integer"}
READ = tool("read", ["path"], path=TEXT, offset=COUNT, limit=COUNT)
FRAGMENTS = [
    "a",
    " ",
    "\n",
    "  x = {'k': [1]}\n",
    '"',
    "\\",
    "é😀",
    "<b>",
    "</",
    "}",
    ",",
    ":",
    "12",
    "true",
    "```",
    "\t",
]


def random_parameter(rng, depth=0):
    """(a schema, a function that draws a valid value)"""
    kind = rng.choice(["text", "integer", "number", "boolean", "enum", "nullable", *["array", "object"] * (depth < 2)])
    if kind == "array":
        schema, draw = random_parameter(rng, depth + 1)
        return {"type": "array", "items": schema}, lambda: [draw() for _ in range(rng.randrange(3))]
    if kind == "object":
        return random_object(rng, depth + 1)
    return {
        "text": (TEXT, lambda: "".join(rng.choices(FRAGMENTS, k=rng.randrange(6)))),
        "integer": ({"type": "integer", "minimum": -5, "maximum": 500}, lambda: rng.randint(-5, 500)),
        "number": ({"type": "number", "minimum": -2}, lambda: rng.choice([0, -1.5, 1e-7, 2.5e22])),
        "boolean": ({"type": "boolean"}, lambda: rng.random() < 0.5),
        "enum": (
            {"type": "string", "enum": ["no", "none", "a b", "7"]},
            lambda: rng.choice(["no", "none", "a b", "7"]),
        ),
        "nullable": ({"anyOf": [{"type": "integer", "minimum": 0}, {"type": "null"}]}, lambda: rng.choice([None, 3])),
    }[kind]


def random_object(rng, depth):
    members = {
        name: random_parameter(rng, depth)
        for name in rng.sample(["a", "ab", "file_path", "-n", "é", "a:title", "ids[]", "x, y"], rng.randrange(5))
    }
    required = [name for name in members if rng.random() < 0.5]

    def draw():
        names = [name for name in members if name in required or rng.random() < 0.7]
        return {name: members[name][1]() for name in rng.sample(names, len(names))}

    return {"type": "object", "properties": {name: one[0] for name, one in members.items()}, "required": required}, draw


def as_the_template_writes(name, ready, calls):
    """The text from the first call to the end of the turn."""
    model = ready.model
    vocabulary, form = model.tokenizer.vocabulary, model.template.format
    made = [
        {
            "id": f"functions.{tool}:{at}" if "Kimi" in name else f"abcdefgh{at}",
            "type": "function",
            "function": {"name": tool, "arguments": arguments},
        }
        for at, (tool, arguments) in enumerate(calls)
    ]
    messages = [{"role": "user", "content": "QUESTION"}, {"role": "assistant", "content": "", "tool_calls": made}]
    variables = {
        "messages": messages,
        "tools": [READ],
        "bos_token": "",
        "eos_token": vocabulary.spelling_of(vocabulary.eos),
    }
    turn = sandbox.render(real_template(name), variables).partition("QUESTION")[2]
    turn = turn.partition("<|start|>assistant")[2] if form.channels else turn[turn.index(form.calls.triggers[0]) :]
    for end in "<|im_end|>", *map(vocabulary.spelling_of, vocabulary.end_tokens):
        turn = turn.partition(end)[0]
    return (f"Hm.{form.thought.closing}" if ready.expected.start is Start.IN_THOUGHT else "") + turn


@pytest.mark.parametrize("name", WITH_CALLS)
def test_random_valid_calls_come_back(name):
    rng, model = random.Random(name), model_with(name)
    for _ in range(12):
        shapes = {tool: random_object(rng, 0) for tool in ("get", "get_all", "mcp__x.y-z")}
        tools = [
            {"type": "function", "function": {"name": one, "parameters": shape[0]}} for one, shape in shapes.items()
        ]
        ready = prepared(model, tools=tools, tool_choice=rng.choice(["auto", "required"]))
        count = rng.randint(1, 3) if model.template.format.calls.next_opening else 1
        calls = [(one, shapes[one][1]()) for one in rng.choices(list(shapes), k=count)]
        result = replay(ready, text := as_the_template_writes(name, ready, calls))
        assert (calls_of(result), result.text, result.finish_reason) == (calls, "", "tool_calls"), text


@pytest.mark.parametrize("name", WITH_CALLS)
def test_invalid_calls_are_stopped(name):
    ready = prepared(model_with(name), tools=[READ], tool_choice="required" if name == LLAMA else "auto")
    assert "read" in spelt(ready.model, ready.tokens)
    for call in ("write", {"path": "a"}), ("read", {"limit": 1}), ("read", {"path": "a", "limit": "x"}):
        with pytest.raises(Forbidden):
            replay(ready, as_the_template_writes(name, ready, [call]))


@pytest.mark.parametrize("name", WITH_CALLS)
def test_arguments_stream_and_a_cut_call_loses_nothing(name):
    options = {"tools": [READ], "tool_choice": "required"}
    ready = prepared(model := model_with(name), **options)
    text = as_the_template_writes(name, ready, [("read", {"path": "ab " * 40 + "END"})])
    tokens = model.tokenizer.encode(text.partition("END")[0], special=True)
    answer = prepared(model, max_tokens=len(tokens), **options).new_answer()
    pieces = list(map(answer.add, tokens))
    assert sum(bool(piece.call_deltas) for piece in pieces) > 20
    whole = answer.completion([])
    assert (whole.finish_reason, whole.tool_calls, whole.text.count("ab ")) == ("length", [], 40)
    assert pieces[-1].cut_call == whole.text


THOUGHTS = {
    QWEN3: "<think>\n{}\n</think>\n\n",
    QWEN35: "{}\n</think>\n\n",
    GEMMA: "<|channel>thought\n{}\n<channel|>",
    GPT_OSS: "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>",
    MUSE: " to=self<|message|>{}<|eom|><|start|>assistant to=user<|message|>",
    MAGISTRAL: "[THINK]{}[/THINK]",
    "GLM-4.6": "\n<think>{}</think>\n",
    "MiniMax-M2": "{}\n</think>\n\n",
    "Kimi-K2-Thinking": "<think>{}</think>",
    "deepseek-ai-DeepSeek-V4": "{}</think>",
}


@pytest.mark.parametrize("options", [{}, {"tools": [READ]}, {"json_schema": COUNT}], ids=["free", "tools", "schema"])
@pytest.mark.parametrize("name", THOUGHTS)
def test_a_thought_is_free_and_stops_bind_only_the_content(name, options):
    model = model_with(name)
    thought = f"One.\n\nI could write {model.template.format.calls.triggers[0]} here, but no."
    ready = prepared(model, stop=["\n\n"], reasoning_effort="high", **options)
    result = replay(ready, THOUGHTS[name].format(thought) + ("6" if "json_schema" in options else "6\n\nMore."))
    assert (result.reasoning, result.text, result.finish_reason) == (thought, "6", "stop")
    assert 0 < result.reasoning_tokens < len(result.tokens)


XML_CALL = "<function=read>\n<parameter=path>\na\n</parameter>\n</function>"


@pytest.mark.parametrize(
    ("name", "text", "reasoning", "content"),
    [
        (QWEN35, f"Look.\n<tool_call>\n{XML_CALL}\n</tool_call>", "Look.", ""),
        (QWEN35, f"Look.\n<tool_call>\n{XML_CALL}\n</tool_call>\n</think>\n", "Look.", ""),
        (QWEN35, f"As {XML_CALL}, so.</think><tool_call>{XML_CALL}</tool_call>", f"As {XML_CALL}, so.", ""),
        (CODER, f"Let me look.\n\n{XML_CALL}\n</tool_call>", "", "Let me look."),
        (CODER, XML_CALL, "", ""),
        (CODER, "<tool_call>\n<function=read>\n<parameter=path>a</parameter>\n</function>\n</tool_call>", "", ""),
        (QWEN3, '<tool_call>{"name":"read","arguments":{\n  "path": "\\u0061"\n}}</tool_call>', "", ""),
        (LLAMA, '{"type": "function", "name": "read", "parameters": {"path": "a"}}', "", ""),
        (
            GPT_OSS,
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
            '<|start|>assistant<|channel|>commentary to=functions.read <|constrain|>json<|message|>{"path":"a"}',
            "Hm",
            "Wait.",
        ),
    ],
)
def test_calls_as_models_really_write_them(name, text, reasoning, content):
    result = replay(prepared(model_with(name), tools=[READ]), text)
    assert (result.reasoning, result.text, calls_of(result)) == (reasoning, content, [("read", {"path": "a"})])


def test_a_call_that_is_only_drafted_in_a_thought_is_not_made():
    draft = f"<tool_call>\n{XML_CALL}\n</tool_call>"
    result = replay(prepared(model_with(QWEN35), tools=[READ]), f"{draft}\n</think>\n\nNo need.")
    assert (result.reasoning, result.text, result.tool_calls) == (draft, "No need.", [])


@pytest.mark.parametrize(
    ("schema", "is_required", "written", "value"),
    [
        (TEXT, False, "null", None),
        (TEXT, True, "null", "null"),
        (TEXT, False, "null and void", "null and void"),
        (TEXT, True, "a </parameter> b", "a </parameter> b"),
        ({"type": ["string", "null"]}, True, "None", None),
        ({"$ref": "#/$defs/Unit"}, True, "celsius", "celsius"),
        ({"anyOf": [{"$ref": "#/$defs/Unit"}, {"type": "null"}]}, True, "null", None),
        ({"allOf": [{"$ref": "#/$defs/Unit"}]}, True, "null_island", "null_island"),
        ({"type": ["string", "integer"]}, True, "12", 12),
        ({}, True, "[1, 2", "[1, 2"),
        ({"type": ["string", "integer"]}, True, "3.10", "3.10"),
        ({"anyOf": [TEXT, {"type": "array", "items": TEXT}]}, True, "[1, 2]", "[1, 2]"),
        ({"$ref": "#/$defs/Either/anyOf/0"}, True, "8080", "8080"),
        ({"enum": [0.5, 1.0]}, True, "1", 1),
        (COUNT, False, "null", None),
        ({"type": "integer", "maximum": 2**64 - 1}, True, str(2**63 + 1), 2**63 + 1),
        (
            {"$ref": "#/$defs/Tree"},
            True,
            '{"kids": [{"kids": [], "n": 1}], "n": 2}',
            {"kids": [{"kids": [], "n": 1}], "n": 2},
        ),
    ],
)
def test_bare_values_follow_their_schema(schema, is_required, written, value):
    offered = tool("f", ["x"] * is_required, x=schema)
    tree = {"type": "object", "properties": {"n": COUNT, "kids": {"type": "array", "items": {"$ref": "#/$defs/Tree"}}}}
    offered["function"]["parameters"]["$defs"] = {
        "Unit": {"enum": ["celsius", "null_island"]},
        "Tree": tree,
        "Either": {"anyOf": [TEXT]},
    }
    text = f"<tool_call>\n<function=f>\n<parameter=x>\n{written}\n</parameter>\n</function>\n</tool_call>"
    assert calls_of(replay(prepared(model_with(CODER), tools=[offered]), text)) == [("f", {"x": value})]


HARD = tool(
    "hard",
    names={"type": "object", "propertyNames": {"pattern": "^x"}, "additionalProperties": TEXT},
    unique={"type": "array", "uniqueItems": True, "items": COUNT},
    either={"oneOf": [TEXT, {"type": "array"}]},
    path={"type": "string", "format": "path"},
    ahead={"type": "string", "pattern": "^(?!x).*$"},
    lost={"$ref": "https://example.com/schema"},
    loop={"$ref": "#/properties/loop"},
    odd={"type": "array", "items": [TEXT], "minItems": -1, "not": {}, "enum": []},
    anything=True,
)


@pytest.mark.parametrize("name", WITH_CALLS)
def test_what_cannot_be_enforced_is_left_loose(name):
    ready = prepared(model_with(name), tools=[HARD, READ])
    call = "hard", {"ahead": "y", "path": "/a", "either": [1], "unique": [1, 2], "names": {"xa": "b"}, "loop": 1}
    assert calls_of(replay(ready, as_the_template_writes(name, ready, [call]))) == [call]


def test_a_thousand_tools_and_a_hundred_parameters():
    wide = tool("wide", ["p99"], **{f"p{at}": COUNT for at in range(100)})
    many = [tool(f"t{at}", [f"a{at}"], **{f"{key}{at}": TEXT for key in "abcdef"}) for at in range(1000)]
    call = "wide", {f"p{at}": at for at in range(99, -1, -1)}
    for tools in [wide], [wide, *many]:
        ready = prepared(model_with(QWEN3), tools=tools, context=1 << 20)
        assert calls_of(replay(ready, as_the_template_writes(QWEN3, ready, [call]))) == [call]


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def called(*arguments):
    calls = [{"id": f"toolu_{at}", "function": {"name": "read", "arguments": one}} for at, one in enumerate(arguments)]
    return turn("assistant", None, tool_calls=calls, reasoning_content="Hm.")


HISTORIES = {
    "system messages": [
        *(turn("system", "W0"), turn("developer", "W1"), turn("user", "W2"), turn("system", "W3")),
        *(turn("assistant", "W4"), turn("user", "W5"), turn("developer", "W6")),
    ],
    "turns in a row": [
        turn("assistant", "W0"),
        turn("user", "W1"),
        turn("user", "W2 \ud83d"),
        turn("assistant", ""),
        turn("user", "W3"),
    ],
    "calls": [
        *(turn("user", "W0"), called('{"path": "W1', json.dumps({"path": "W2"}), "no JSON")),
        *(turn("tool", "W4", tool_call_id="toolu_1"), turn("tool", "W3", tool_call_id="toolu_0"), turn("tool", "W5")),
        turn("user", "W6"),
    ],
    "a lost call": [turn("user", "W0"), turn("assistant", "W1"), turn("tool", "W2", tool_call_id="gone")],
}


@pytest.mark.parametrize("name", WITH_CALLS + OTHERS)
def test_every_history_renders_and_loses_nothing(name):
    for kind, messages in HISTORIES.items():
        for tools in [], [READ]:
            text = spelt(model := model_with(name), prepared(model, messages, tools=tools).tokens)
            words = [f"W{at}" for at in range(9) if f"W{at}" in str(messages)]
            assert [text.count(word) for word in words] == [1] * len(words), (kind, text)
            in_place = words[2 * ("Nemo-" in name) :]  # Mistral Nemo puts the system message before the last turn
            assert kind == "calls" or sorted(in_place, key=text.index) == in_place, (kind, text)


@pytest.mark.parametrize("name", WITH_CALLS + OTHERS)
def test_a_last_assistant_turn_is_continued(name):
    messages = [turn("user", "Colours?"), turn("assistant", "Red, ")]
    ready = prepared(model_with(name), messages, continue_final_message=True, tools=[READ])
    assert spelt(ready.model, ready.tokens).endswith("Red, ")
    result = replay(ready, " green.")
    assert (result.reasoning, result.text) == ("", " green.")
    with pytest.raises(RequestError, match="a begun answer"):
        prepared(ready.model, messages, continue_final_message=True, json_schema=COUNT)


@pytest.mark.parametrize("name", [QWEN3, QWEN35])
def test_a_begun_thought_is_continued(name):
    ready = prepared(
        model_with(name), [turn("user", "?"), turn("assistant", "<think>\nFirst")], continue_final_message=True
    )
    assert spelt(ready.model, ready.tokens).endswith("assistant\n<think>\nFirst")
    result = replay(ready, " this.</think>So.")
    assert (result.reasoning, result.text) == (" this.", "So.")


def test_the_effort_reaches_the_template_or_becomes_a_budget():
    def prompt(name, **options):
        return spelt(model_with(name), prepared(model_with(name), **options).tokens)

    assert "Reasoning: low" in prompt(GPT_OSS, reasoning_effort="minimal")
    assert "Absolute maximum" in prompt("deepseek-ai-DeepSeek-V4", reasoning_effort="max")
    assert prompt(QWEN3, reasoning_effort="none").endswith("</think>\n\n")
    assert prepared(model_with(QWEN3), reasoning_effort="low").thinking.tokens == 2048
    assert prepared(model_with("MiniMax-M2"), reasoning_effort="none").thinking.tokens == 0


def test_every_template_compiles():
    failures = {}
    for path in VECTORS.glob("*.jinja"):
        try:
            sandbox.render("{% if false %}" + path.read_text(encoding="utf-8") + "{% endif %}", {})
        except sandbox.TemplateFailure as error:
            failures[path.name] = str(error)
    assert failures == {}
    assert sandbox.render("a{%- generation %}b{% endgeneration -%} c", {}) == "abc"


@pytest.mark.parametrize(
    ("vocabulary", "marks"),
    [
        ("starcoder", ("<fim_prefix>", "<fim_suffix>", "<fim_middle>")),
        ("deepseek-coder", ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>")),
    ],
)
def test_fill_in_the_middle_uses_the_models_own_tokens(vocabulary, marks):
    model = TextOnly(VECTORS / f"ggml-vocab-{vocabulary}.gguf")
    ready = prepare(model, Request(prompt=Infill("def f(", "):", [("a.py", "x = 1")])), 4096)
    assert spelt(model, ready.tokens).endswith(
        "x = 1" + "<file_sep>filename\n" * (vocabulary == "starcoder") + "{}def f({}):{}".format(*marks)
    )
    assert replay(ready, f"a, b{marks[0]}more").text == "a, b"


def test_a_small_schema_that_stands_for_a_huge_one_still_gets_an_answer():
    offered = tool("f", x={"$ref": "#/$defs/d0"})
    steps = {f"d{at}": {"anyOf": [{"$ref": f"#/$defs/d{at + 1}"}] * 2} for at in range(60)}
    offered["function"]["parameters"]["$defs"] = steps
    text = '<tool_call>{"name": "f", "arguments": {"x": [1]}}</tool_call>'
    assert calls_of(replay(prepared(model_with(QWEN3), tools=[offered]), text)) == [("f", {"x": [1]})]


@pytest.mark.parametrize("name", [QWEN35, "GLM-4.6", GEMMA, QWEN3])
def test_arguments_that_a_schema_does_not_name_or_names_twice(name):
    def shape(kind, path):
        return {"properties": {"kind": {"const": kind}, "path": path}, "required": ["kind", "path"]}

    schemas = {
        "env": {"additionalProperties": TEXT},
        "union": {"oneOf": [shape("s", TEXT), shape("i", COUNT)]},
        "free": {"properties": {"h": {"type": "object"}}},
    }
    tools = [{"function": {"name": one, "parameters": schema}} for one, schema in schemas.items()]
    calls = [
        ("env", {"PORT": "8080"}),
        ("union", {"kind": "s", "path": "12"}),
        ("union", {"kind": "i", "path": 12}),
        ("free", {"h": {"my key": "en", "og:title": True, "a,b": [1, {"c": None}]}}),
    ]
    ready = prepared(model_with(name), tools=tools)
    assert calls_of(replay(ready, as_the_template_writes(name, ready, calls))) == calls


def test_a_value_whose_line_break_is_left_out_swallows_no_other():
    text = "<function=read>\n<parameter=path>\na</parameter>\n<parameter=limit>\n5\n</parameter>\n</function>"
    assert calls_of(replay(prepared(model_with(CODER), tools=[READ]), text)) == [("read", {"path": "a", "limit": 5})]


def test_an_invalid_call_in_a_thought_is_not_made():
    draft = XML_CALL.replace("</function>", "<parameter=limit>\nabc\n</parameter>\n</function>")
    result = replay(prepared(model_with(QWEN35), tools=[READ]), draft)
    assert (result.reasoning, result.tool_calls) == (draft, [])


def test_results_find_their_calls_by_name_and_past_a_system_message():
    calls = [{"function": {"name": name}} for name in ("weather", "time")]
    results = turn("tool", "noon", name="time"), turn("developer", "Hurry."), turn("tool", "sunny", name="weather")
    ready = prepared(model_with(GPT_OSS), [turn("user", "?"), turn("assistant", "", tool_calls=calls), *results])
    said = re.findall(r'functions\.(\w+) to=assistant.*?"(\w+)"', spelt(ready.model, ready.tokens))
    assert said == [("weather", "sunny"), ("time", "noon")]


def test_truncation_drops_an_agents_oldest_steps_and_keeps_its_task():
    steps = [one for at in range(30) for one in (called("{}"), turn("tool", f"R{at}. " + "word " * 100))]
    ready = prepared(model_with(QWEN3), [turn("user", "TASK"), *steps], context=2000, truncate=True)
    text = spelt(ready.model, ready.tokens)
    assert ("TASK" in text, "R0." in text, "R29." in text, 1300 < len(ready.tokens) <= 1500) == (
        True,
        False,
        True,
        True,
    )


def test_a_begun_answer_keeps_its_own_thought():
    messages = [turn("user", "?"), turn("assistant", "<think>\na\n</think>\nThe")]
    ready = prepared(model_with(QWEN35), messages, continue_final_message=True)
    assert spelt(ready.model, ready.tokens).endswith("assistant\n<think>\na\n</think>\nThe")
