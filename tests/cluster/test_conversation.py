"""What `run`, `ask` and `chat` do with their input and their exit status, against a model in this process."""

import io
import os
import sys
from types import SimpleNamespace

import pytest
from layerline.cli import standard_input
from layerline.cli.conversation import converse
from layerline.cli.flags.answer import AnswerFlags
from layerline.cli.standard_input import read_prompt
from layerline.engine import LayerlineError, Model, Sampling
from layerline.engine.requests.outputs import Piece

OBJECT = '{"const": {"name": "a rather long value"}}'


@pytest.fixture
def client(tiny_model):
    def stream(prompt, sampling, model, **options):
        prompts.append(prompt)
        completion = engine.generate(prompt, Sampling(seed=1), **options)
        yield Piece(completion.text, completion=completion)

    prompts = []
    with Model(tiny_model, backend="cpu", threads=1) as engine:
        yield SimpleNamespace(stream=stream, prompts=prompts)


def pipe_in(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), "latin-1", newline="\n"))


@pytest.mark.parametrize(
    ("piped", "argument", "prompt"),
    [
        ("é\nb\n".encode(), "Sum up", "é\nb\n\nSum up"),
        ("é\r\nb\r\n".encode("utf-8-sig"), "Sum up", "é\nb\n\nSum up"),
        (b"a\n", None, "a\n"),
        (b"\n", "Sum up", "Sum up"),
    ],
)
def test_piped_text_joins_the_prompt(piped, argument, prompt, monkeypatch):
    pipe_in(monkeypatch, piped)
    assert read_prompt(argument) == prompt


def test_input_that_is_not_text_is_refused_rather_than_dropped(monkeypatch):
    pipe_in(monkeypatch, b"%PDF\xff\xfe")
    with pytest.raises(LayerlineError, match="not UTF-8"):
        read_prompt("Sum up")


def test_closed_or_unreadable_input_is_no_input(monkeypatch):
    with open(os.open(os.devnull, os.O_WRONLY)) as from_nohup:
        for stdin in (None, from_nohup):
            monkeypatch.setattr(sys, "stdin", stdin)
            assert read_prompt("hi") == "hi"


@pytest.mark.parametrize("is_blocking", [True, False])
def test_a_slow_pipe_is_waited_for_and_the_wait_is_explained(is_blocking, monkeypatch):
    def write_once_told(text):
        notes.append(text)
        os.write(writer, b"late")
        os.close(writer)

    (reader, writer), notes = os.pipe(), []
    os.set_blocking(reader, is_blocking)
    monkeypatch.setattr(standard_input, "_QUIET_SECONDS", 0.05)
    monkeypatch.setattr(standard_input, "note", write_once_told)
    with open(reader) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert read_prompt("Sum up") == "late\n\nSum up"
    assert notes[0].startswith("Waiting for standard input")


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ({"json_schema": OBJECT, "max_tokens": 3}, "--max-tokens"),
        ({"json_schema": OBJECT, "max_tokens": 3, "json": True}, "--max-tokens"),
        ({"json_schema": OBJECT, "stop": ["long"]}, "--stop"),
        ({"grammar": 'root ::= "one two three four"', "max_tokens": 3}, "--max-tokens"),
    ],
)
def test_a_constrained_answer_that_was_cut_off_fails(client, flags, remedy):
    with pytest.raises(LayerlineError, match=f"cut off.*{remedy}"):
        converse(client, "", "hi", AnswerFlags(**flags))


def test_a_whole_one_succeeds(client, capsys):
    converse(client, "", "hi", AnswerFlags(json_schema=OBJECT, stop=["never"]))
    assert capsys.readouterr().out.rstrip().endswith("}")


def test_ctrl_c_at_the_prompt_keeps_the_conversation(client, monkeypatch):
    def typed(prompt):
        if (line := next(lines)) == "^C":
            raise KeyboardInterrupt
        return line

    lines = iter(["one", "^C", "two", "/exit"])
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(isatty=lambda: True))
    monkeypatch.setattr("builtins.input", typed)
    try:
        converse(client, "", None, AnswerFlags(grammar='root ::= "Yes."'))
    except KeyboardInterrupt:
        pytest.fail("it ended the chat")
    assert [message["content"] for message in client.prompts[-1]] == ["one", "Yes.", "two"]


def test_a_piped_chat_fails_at_a_turn_that_gets_no_answer(client, monkeypatch):
    pipe_in(monkeypatch, b"word " * 3000 + b"\nSum that up\n")
    with pytest.raises(LayerlineError, match="context"):
        converse(client, "", None, AnswerFlags(max_tokens=1))


def test_a_piped_chat_obeys_commands_and_fails_at_an_unknown_one(client, monkeypatch):
    pipe_in(monkeypatch, b"one\n/clear\ntwo\n/nonsense\nthree\n")
    with pytest.raises(LayerlineError, match="/nonsense is not a command"):
        converse(client, "", None, AnswerFlags(max_tokens=1))
    assert [[message["content"] for message in prompt] for prompt in client.prompts] == [["one"], ["two"]]
