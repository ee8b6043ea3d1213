"""An answer that is cut at any token, and resumed by a coordinator that has never seen it, adds up to the whole."""

import shutil
from dataclasses import replace

import pytest
from layerline.client.messages import PieceReader, request_message
from layerline.coordinator.rpc.generate import _event_of, _request_of
from layerline.coordinator.serving.generation import Reply
from layerline.engine.errors import RequestError, UnavailableError
from layerline.engine.features import Features
from layerline.engine.loaded_model import LoadedModel
from layerline.engine.prepare import prepare
from layerline.engine.requests.request import request_of
from layerline.engine.requests.resume import ChangedError
from layerline.engine.sampling.params import Sampling

from support.replay import tool
from support.scripted_cluster import xml_call
from support.vocabularies import VECTORS, needs_vectors

CONTEXT = 2048
READ = tool("read", ["path"], path={"type": "string"}, limit={"type": "integer"})
CALLS = f"Hm, é.\n</think>\n\nLook.\n\n{xml_call('read', path='aé', limit=5)}\n{xml_call('read', path='b')}"


def message_of(prompt="Hi", n=1, sampling=None, **options):
    return request_message("", request_of(prompt, sampling, options, n))


def serve(model, message, reader, tokens, context=CONTEXT):
    """One call, in which each open choice gets the next of `tokens`. Returns its pieces."""
    reader.resume(message)
    reply, pieces = Reply([prepare(model, _request_of(message), context)]), []
    for generation in reply.generations:
        for token in tokens[len(generation.sequence.tokens) - generation.prompt_length :]:
            if not generation.is_over:
                generation.add(token, None)
                event = _event_of(generation.take_unread())
                event.checkpoint = reply.checkpoint
                pieces.append(reader.read(event))
    return pieces


@needs_vectors
@pytest.mark.parametrize(
    ("said", "options", "reason"),
    [
        (CALLS, {"tools": [READ]}, "tool_calls"),
        (CALLS, {"tools": [READ], "max_tokens": 80}, "length"),
        ("END?\n</think>\n\nThe EN is né, the END is here", {"stop": ["END"]}, "stop"),
    ],
)
def test_thoughts_calls_stop_strings_and_limits_carry_over_any_cut(tiny_model, said, options, reason):
    model = LoadedModel(tiny_model)
    model.use_template(VECTORS / "Qwen3.5-4B.jinja")
    tokens = [*said.encode(), max(model.tokenizer.vocabulary.end_tokens)]  # the first tokens are the bytes

    def facts(pieces):
        whole, deltas = pieces[-1].completion, [delta for piece in pieces for delta in piece.call_deltas]
        for call in whole.tool_calls:
            assert "".join(delta.arguments for delta in deltas if delta.id == call.id) == call.arguments
        calls = [replace(call, id="") for call in whole.tool_calls]
        return replace(whole, tool_calls=calls, prefill_tokens_per_s=0, decode_tokens_per_s=0), len(
            {d.id for d in deltas}
        )

    expected = facts(serve(model, message_of(**options), PieceReader(), tokens))
    assert (expected[0].finish_reason, bool(expected[0].reasoning)) == (reason, True)
    message, reader, pieces = message_of(**options), PieceReader(), []
    for cut in range(1, len(expected[0].tokens) + 1):
        pieces += serve(model, message, reader, tokens[:cut])
    assert facts(pieces) == expected


def test_a_finished_choice_is_left_out_and_one_that_has_not_begun_starts(tiny_model):
    model, message, reader = LoadedModel(tiny_model), message_of([5], n=3, max_tokens=2), PieceReader()
    reply = Reply([prepare(model, _request_of(message), CONTEXT)])
    for generation, tokens in zip(reply.generations, (b"ab", b"a"), strict=False):
        for token in tokens:
            generation.add(token, None)
        event = _event_of(generation.take_unread())
        event.checkpoint = reply.checkpoint
        reader.read(event)
    assert [(piece.index, piece.text) for piece in serve(model, message, reader, b"ab")] == [
        (1, "b"),
        (2, "a"),
        (2, "b"),
    ]
    assert reader.is_complete(message)


def test_the_same_turns_are_dropped_under_another_context(tiny_model):
    turns = [{"role": role, "content": "word " * 10} for role in ("user", "assistant") * 5][:-1]
    model, message, reader = LoadedModel(tiny_model), message_of(turns, truncate=True, max_tokens=2), PieceReader()
    serve(model, message, reader, b"a", context=200)
    with pytest.raises(UnavailableError, match="hold only 20 tokens"):
        serve(model, message, reader, b"ab", context=20)
    whole = serve(model, message, reader, b"ab")[-1].completion
    assert (whole.text, whole.dropped_messages > 0, len(whole.prompt_tokens) < 200) == ("ab", True, True)


def test_nothing_goes_on_that_would_not_be_the_same_answer(tiny_model, tmp_path):
    message, reader = message_of(max_tokens=9), PieceReader()
    serve(LoadedModel(tiny_model), message, reader, b"abc")
    assert [piece.text for piece in serve(LoadedModel(tiny_model), message, reader, b"abcd")] == ["d"]

    with open(retrained := shutil.copy(tiny_model, tmp_path / "same-header.gguf"), "r+b") as file:
        file.seek(-64, 2)
        file.write(b"\x01")
    (tmp_path / "other.jinja").write_text("{{ messages[0].content }}!")
    templated, with_defaults = LoadedModel(tiny_model), LoadedModel(tiny_model)
    templated.use_template(tmp_path / "other.jinja")
    with_defaults.sampling_defaults = {"temperature": 0.1}
    for model in LoadedModel(retrained), templated, with_defaults, LoadedModel(tiny_model, Features(kv_quant="q8_0")):
        with pytest.raises(ChangedError):
            serve(model, message, reader, b"abcde")


@pytest.mark.parametrize(
    ("spoil", "kind", "phrase"),
    [
        (lambda message: message.resume.ClearField("checkpoint"), RequestError, "no checkpoint"),
        (lambda message: message.resume.choices.add(), RequestError, "one for each"),
        (lambda message: message.resume.choices[0].tokens.append(-1), RequestError, "unknown token"),
        (lambda message: message.resume.choices[0].tokens.extend([7] * 9), RequestError, "as many tokens"),
        (lambda message: message.resume.choices[0].tokens.append(65), ChangedError, "ask again"),
        (lambda message: setattr(message.sampling, "seed", 2), ChangedError, "ask again"),
    ],
)
def test_a_malformed_resume_is_refused(tiny_model, spoil, kind, phrase):
    model, message, reader = LoadedModel(tiny_model), message_of([5], 1, Sampling(seed=1), max_tokens=9), PieceReader()
    serve(model, message, reader, b"abc")
    reader.resume(message)
    spoil(message)
    with pytest.raises(kind, match=phrase):
        Reply([prepare(model, _request_of(message), CONTEXT)])
