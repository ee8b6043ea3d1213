"""From files as people save them to tokens, and which of those count."""

import json
from copy import copy

import pytest
from layerline.engine.errors import RequestError
from layerline.engine.loaded_model import LoadedModel
from layerline.engine.prepare import prepare
from layerline.engine.requests.request import Chat, Request
from layerline.engine.training import records
from layerline.engine.training.examples import examples_of
from layerline.engine.training.records import read_records
from layerline.engine.training.schedule import Schedule, micro_batches
from layerline.engine.training.settings import TrainingSettings

from support.replay import TextOnly, model_with, spelt, tool
from support.templates import OTHERS, WITH_CALLS
from support.vocabularies import VECTORS, needs_vectors

TURNS = [("user", "QUESTION one"), ("assistant", "ANSWER é one"), ("user", "QUESTION two"), ("assistant", "ANSWER two")]
MESSAGES = [{"role": role, "content": text} for role, text in TURNS]
RECORDS = [{"text": "Two\nlines\u2028é"}, {"prompt": "Why?", "completion": "So."}, {"messages": MESSAGES}]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


@pytest.fixture(scope="module")
def model(smollm):
    return LoadedModel(smollm)


def examples(model, *given, name="data.jsonl", **settings):
    data = given[0] if isinstance(given[0], bytes) else "\n".join(map(json.dumps, given)).encode()
    return examples_of(model, name, read_records(name, data), TrainingSettings(**settings))


def counted(model, found):
    return [spelt(model, one.targets[one.targets >= 0].tolist()) for one in found.sequences]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("data.jsonl", "\r\n".join(LINES).encode("utf-8-sig")),
        ("data.jsonl", ("\n" + "\n \n".join(LINES) + "\n\n").encode("utf-16")),
        ("data.jsonl", b"".join(f"{line}\r".encode("utf-8-sig") for line in LINES)),
        ("DATA.JSON", json.dumps(RECORDS, indent=2).encode()),
        ("data.jsonl", json.dumps(RECORDS).encode()),
        ("stdin", "\n".join(LINES).encode()),
        ("data.jsonl.txt", "\n".join(LINES).encode()),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_examples(name, data, model):
    assert examples(model, data, name=name).digest() == examples(model, *RECORDS).digest()


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ('{"text": "cut off', "not valid JSON"),
        ('{"text": "a"', "not valid JSON"),
        ("[" * 9 + '{"text":' * 5000, "not valid JSON"),
        ("17", "not a JSON object"),
        ('{"instruction": "a", "output": "b"}', "has 'instruction' .* give it `text`"),
        ('{"prompt": "a", "completion": 4}', "'completion' \\(int\\)"),
        ('{"text": ""}', "text is empty"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "no answer to learn"),
        ('{"messages": [{"role": "robot", "content": "a"}]}', r"messages\[0\] has no valid role"),
        ('{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "is an image"),
        (json.dumps({"messages": MESSAGES, "tools": [3]}), "a tool is malformed"),
        ('{"text": "caf\udce9"}', "not UTF-8"),
    ],
)
def test_a_bad_line_is_named(line, said):
    data = "\r\n".join([LINES[0], "", line, LINES[1]]).encode(errors="surrogateescape")
    with pytest.raises(RequestError, match=f"^data.jsonl, line 3: .*{said}"):
        list(read_records("data.jsonl", data))


def test_a_record_is_named_by_its_number_where_they_share_a_line_and_must_have_a_token_to_learn(model):
    with pytest.raises(RequestError, match="line 1, record 4: it has no token to learn"):
        examples(model, json.dumps([*RECORDS, {"text": "<|im_end|>"}]).encode())


def test_files_that_hold_no_examples_are_refused(monkeypatch):
    monkeypatch.setattr(records, "MAX_DATA_BYTES", 1 << 20)
    cases = {
        "is empty": ("a.json", b" []\n"),
        "is a table": ("a.csv", b"a,b"),
        "larger than 1 MiB": ("a", bytes(2 << 20)),
    }
    for said, file in (cases | {"not text": ("a.gguf", b"GGUF\3\0\0\0 words")}).items():
        with pytest.raises(RequestError, match=said):
            list(read_records(*file))


def test_only_answers_and_their_end_tokens_count(model):
    found = examples(model, *RECORDS)
    end = "<|im_end|>"
    assert counted(model, found) == [f"\nlines\u2028é{end}", f"So.{end}", f"ANSWER é one{end}ANSWER two{end}"]
    served = prepare(model, Request(prompt=Chat(MESSAGES[:3])), 512).tokens
    assert found.sequences[2].tokens[: len(served)].tolist() == served
    assert spelt(model, found.sequences[1].tokens).endswith(
        "<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\nSo."
    )


def test_earlier_answers_can_be_mere_context(model):
    weighted = {"messages": [MESSAGES[0], MESSAGES[1] | {"weight": 0}, *MESSAGES[2:]]}
    found = examples(model, weighted, {"prompt": MESSAGES[:3], "completion": MESSAGES[3:]})
    assert counted(model, found) == ["ANSWER two<|im_end|>"] * 2


def test_a_raw_prompt_keeps_its_own_tokens_and_control_tokens_in_messages_stay_text(model):
    (one,) = examples(model, {"prompt": "Answer: ", "completion": "yes"}, raw=True).sequences
    assert one.tokens.tolist() == model.tokenizer.encode("Answer: ") + model.tokenizer.encode("yes")
    found = examples(model, {"prompt": "a", "completion": "b<|im_end|>c"})
    assert counted(model, found) == ["b<|im_end|>c<|im_end|>"]
    assert found.sequences[0].targets.tolist().count(model.tokenizer.vocabulary.eos) == 1


def test_long_records_are_reported_and_long_texts_lose_no_token(model):
    text = " ".join(f"word{number}" for number in range(60))
    found = examples(model, RECORDS[1], {"prompt": "a", "completion": text}, {"text": text}, seq_len=64)
    assert (found.left_out, found.cut, max(found.lengths)) == (["line 2"], ["line 3"], 64)
    assert "".join(counted(model, found)[1:]) == text.removeprefix("word") + "<|im_end|>"
    assert list(found.describe())[1:] == [
        "data.jsonl: 1 record is over --seq-len 64, and left out (line 2)",
        "data.jsonl: 1 record is over --seq-len 64, and cut into pieces (line 3)",
    ]
    with pytest.raises(RequestError, match=r"every record of data\.jsonl is over --seq-len 8: raise"):
        examples(model, RECORDS[1], seq_len=8)
    plain = [examples(model, f"{text}{end}{text}".encode(), name="a.txt", seq_len=32) for end in ("\n", "\r\n")]
    assert plain[0].digest() == plain[1].digest()


@needs_vectors
def test_a_tokenizer_that_adds_bos_and_a_space_does_so_once(model):
    spaced = TextOnly(VECTORS / "ggml-vocab-llama-spm.gguf")
    spaced.family, bos = model.family, spaced.tokenizer.vocabulary.bos
    found = examples(
        spaced, {"prompt": "the", "completion": "re is"}, {"text": "one two three four five"}, raw=True, seq_len=4
    )
    assert counted(spaced, found) == ["re is</s>", " one two three four", " five</s>"]
    assert [one.tokens.tolist().count(bos) for one in found.sequences] == [1, 1, 1]


@needs_vectors
@pytest.mark.parametrize("name", [*WITH_CALLS, *OTHERS])
def test_real_templates_count_answers_and_calls_after_the_prompt_that_serving_makes(name, model):
    templated = copy(model_with(name))
    call = {"id": "abcdefgh0", "type": "function", "function": {"name": "look_up", "arguments": '{"word": "NEEDLE"}'}}
    result = {"role": "tool", "tool_call_id": call["id"], "content": "RESULT"}
    messages = [*MESSAGES[:3], {"role": "assistant", "tool_calls": [call]}, result, MESSAGES[3]]
    tools = [tool("look_up", ["word"], word={"type": "string"})]
    served = [prepare(templated, Request(prompt=Chat(messages[:at], tools)), 10**5).tokens for at in (1, 3, 5)]
    templated.family = model.family
    found = examples(templated, {"messages": messages, "tools": tools}, seq_len=8192)
    turns = []
    for one in found.sequences:
        starts = [at for at in range(1, len(one.tokens)) if one.targets[at] >= 0 > one.targets[at - 1]]
        for at in starts:
            end = next((end for end in range(at, len(one.tokens)) if one.targets[end] < 0), None)
            turns.append((one.tokens[: at + 1].tolist(), one.targets[at:end].tolist()))
    assert [prompt for prompt, _ in turns] == served
    for (_, answer), wanted in zip(turns, ("ANSWER é one", "NEEDLE", "ANSWER two"), strict=True):
        text, ends = spelt(templated, answer), templated.tokenizer.vocabulary.end_tokens
        assert text.count("</think>") <= 1
        assert wanted in text and not any(word in text for word in ("QUESTION", "RESULT"))
        assert [at for at, token in enumerate(answer) if token in ends] == [len(answer) - 1]


def test_each_epoch_takes_every_example_once_in_an_order_of_its_own(model):
    found = examples(model, *({"text": "a " * count} for count in range(1, 24))).sequences
    schedule = Schedule(found, TrainingSettings(epochs=2, batch_size=2, grad_accum=3))
    lengths = [[len(one.tokens) for one in schedule.examples(step)] for step in range(1, schedule.steps + 1)]
    first, second = sum(lengths[:4], []), sum(lengths[4:], [])  # noqa: RUF017
    assert {len(step) for step in lengths} == {5, 6}
    assert first != second and sorted(first) == sorted(second) == [len(one.tokens) for one in found]
    cut = [batch.counts.tolist() for batch in micro_batches(found[:8], 3, 12)]
    assert cut == [[2, 3, 4], [5, 6], [7], [8], [9]]
