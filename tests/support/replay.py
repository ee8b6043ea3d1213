"""Plays a model's text through a chat template, the grammar and the parser, token by token."""

import json
import re
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

from layerline.engine.chat.template import ChatTemplate
from layerline.engine.files.gguf.file import GgufFile
from layerline.engine.grammar.matcher import Matcher, TokenTable
from layerline.engine.loaded_model import LoadedModel
from layerline.engine.prepare import prepare
from layerline.engine.requests.outputs import Piece
from layerline.engine.requests.request import request_of

from support.vocabularies import VECTORS, write_byte_bpe

# These have their family's real vocabulary. The others get a small one, in which every marker is a control token.
_REAL_VOCABULARIES = {"Qwen3.5": "qwen35", "google-gemma-4": "gemma-4", "meta-llama": "llama-bpe", "Qwen-Qwen": "qwen2"}
_MARKERS = re.compile(r"<\|\w+\|>|<｜[\w▁]+｜>|｜DSML｜|\[/?[A-Z_]{4,}\]|\[e~\[|</?think>|</?tool_call>")


class Forbidden(Exception):
    """By the grammar."""


class TextOnly(LoadedModel):
    def __init__(self, path):
        self.file = GgufFile(path)
        self.family = SimpleNamespace(vocabulary=len(self.tokenizer.vocabulary), pooled=None, projector=None)


def real_template(name):
    return (VECTORS / f"{name}.jinja").read_text(encoding="utf-8")


@cache
def model_with(name):
    """A model with no weights, and the real template of that name."""
    source = real_template(name)
    if real := next((file for start, file in _REAL_VOCABULARIES.items() if name.startswith(start)), None):
        model = TextOnly(VECTORS / f"ggml-vocab-{real}.gguf")
    else:
        ends = ["<SPECIAL_12>", "<|return|>", "<|call|>"] if "gpt-oss" in name else ["<SPECIAL_12>"]
        controls = list(dict.fromkeys([*ends, *_MARKERS.findall(source + "<|constrain|><|observation|><|user|>")]))
        with tempfile.TemporaryDirectory() as folder:
            model = TextOnly(write_byte_bpe(Path(folder, "vocabulary.gguf"), "qwen2", controls=controls))
    model.template = ChatTemplate(model.file.header, model.tokenizer, source)
    return model


def prepared(model, prompt="hi", context=1 << 16, **options):
    return prepare(model, request_of(prompt, None, options), context)


def spelt(model, tokens):
    vocabulary = model.tokenizer.vocabulary
    data = (vocabulary.bytes_of(token) or vocabulary.spelling_of(token).encode() for token in tokens)
    return b"".join(data).decode()


@cache
def token_table(model):
    return TokenTable(model.token_bytes(), sorted(model.tokenizer.vocabulary.end_tokens))


def replay(ready, text):
    """The completion, had the model written `text` and then its end token. What was streamed must add up to it."""
    model, answer, streamed = ready.model, ready.new_answer(), Piece()
    matcher = Matcher(token_table(model), ready.grammar) if ready.grammar else None
    for token in (tokens := [*model.tokenizer.encode(text, special=True), model.tokenizer.vocabulary.eos]):
        if matcher and not matcher.allows(token):
            raise Forbidden(f"{spelt(model, [token])!r} after {spelt(model, tokens[: len(streamed.tokens)])!r}")
        if matcher:
            matcher.consume(token)
        streamed.extend(answer.add(token))
        if answer.finish_reason:
            break
    whole = answer.completion([])
    for call in whole.tool_calls:
        assert "".join(delta.arguments for delta in streamed.call_deltas if delta.id == call.id) == call.arguments
    return whole


def calls_of(result):
    return [(call.name, json.loads(call.arguments)) for call in result.tool_calls]


def tool(name, required=(), **properties):
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": schema}}
