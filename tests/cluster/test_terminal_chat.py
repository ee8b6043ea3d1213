"""`chat` on a pseudo-terminal."""

import json
import sys

import pytest
from layerline.cli.chat.served import model_called

pytest.importorskip("termios")

from support import scripted_chat
from support.terminal import Terminal

UP = "\x1b[A"


@pytest.fixture
def chat(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERLINE_STATE_DIR", str(tmp_path / "state"))
    (tmp_path / "answer.md").write_text("Yes.")
    return lambda *flags: Terminal([sys.executable, "-P", scripted_chat.__file__, "chat", *flags], cwd=tmp_path)


def asked(folder):
    return [json.loads(line) for line in (folder / "asked.jsonl").read_text().splitlines()]


def test_messages_commands_and_history(chat, tmp_path):
    with chat() as terminal:
        terminal.wait_for("Which model?")
        terminal.type("2\r")
        terminal.enter("\x1b[200~  if a:\r\r/bye\r\x1b[201~\r")
        terminal.enter("dropped\x03")
        for keys in ("one\x1b\rtwo\r", '"""a\rb"""\r', "/sytem x\r", "/system Be brief.\r", "/model embedder\r"):
            terminal.enter(keys)
        for keys in ("/save a.json\r", "/save answer.md\r", "/clear\r", "/model small\r", "//help\r", "/etc/a b\r"):
            terminal.enter(keys)
        assert terminal.leave("/bye\r") == 0
    first = ["  if a:\n\n/bye", "Yes.", "one\ntwo", "Yes.", "a\nb"]
    assert asked(tmp_path)[2:] == [
        ["big:latest", None, first],
        ["small", "Be brief.", ["/help"]],
        ["small", "Be brief.", ["/help", "Yes.", "/etc/a b"]],
    ]
    shown = "\n".join(terminal.lines())
    for phrase in ("big:latest will be loaded", "did you mean /system?", "is called embedder", "answer.md exists"):
        assert phrase in shown
    saved = json.loads((tmp_path / "a.json").read_text())
    assert [message["content"] for message in saved["messages"]] == ["Be brief.", *first, "Yes."]

    (history,) = (tmp_path / "state").iterdir()
    assert history.stat().st_mode & 0o077 == 0
    with chat("--model", "small") as terminal:
        terminal.wait_for(">")
        terminal.type(UP + UP)
        terminal.wait_for("> /etc/a b")


def test_markdown_loses_no_text_and_drives_no_terminal(chat, tmp_path):
    code = [f"    step({number})" for number in range(40)]  # taller than the screen
    hostile = "\x1b]0;title\x07 \x9b2J &#27;[2J <http://a.invalid/%1b%5b2J> [link](http://a.invalid/\x1b[2J)"
    parts = [
        "**Bold** List<int>\nnext line",
        "\n".join(["```python", *code, "```"]),
        "1. one\n\n2. two",
        hostile,
        "End",
    ]
    (tmp_path / "answer.md").write_text("\n\n".join(parts))
    with chat("--model", "small", "--no-history") as terminal:
        terminal.enter("hi\r")
        lines = terminal.lines()
        terminal.enter("/markdown\r")
        terminal.enter("again\r")
        assert terminal.leave("\x04") == 0
    start = lines.index("> hi") + 1
    assert lines[start : start + 44] == ["Bold List<int>", "next line", "", *code, ""]
    assert [line.split() for line in lines[start + 44 :] if line][:2] == [["1", "one"], ["2", "two"]]
    assert lines.count("End") == 1
    assert "**Bold** List<int>" in terminal.lines()
    assert not any(code in terminal.received for code in (b"\x1b]", b"\x07", "\x9b".encode(), b"\x1b[2J"))
    assert not (tmp_path / "state").exists()


def test_no_name_means_the_default_model():
    models = [{"name": name, "adapters": [], "is_default": name == "b"} for name in "ab"]
    assert model_called(models, "")["name"] == "b"
    assert model_called([models[0]] * 2, "") is None
