"""Turns records into tokens, and says which of them are to be learned."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import xxhash

from ..chat.expectation import Start
from ..chat.prompt import render_chat, render_history
from ..errors import RequestError
from ..graph.batch import common_length
from ..loaded_model import LoadedModel
from ..requests.request import Chat
from .records import Completion, Conversation, Record, Text
from .settings import TrainingSettings
from .stage import NO_TARGET, MicroBatch

_USUAL_LENGTH, _USUAL_WINDOW = 2048, 512  # of a record, and of a piece of a plain text file
_LONGEST_TURN_OPENING = 32  # tokens that a template writes before an answer, and not before an earlier one
_LINES_NAMED = 5

Tokens = tuple[list[int], list[bool]]  # and whether each counts


@dataclass
class Examples:
    name: str
    sequences: list[MicroBatch] = field(default_factory=list)  # of one sequence each
    limit: int = 0  # tokens of an example
    left_out: list[str] = field(default_factory=list)  # the places of the records that are longer
    cut: list[str] = field(default_factory=list)  # and of the texts that are, which become several examples

    @property
    def lengths(self) -> list[int]:
        return [len(one.tokens) for one in self.sequences]

    @property
    def targets(self) -> int:
        return sum(one.target_count for one in self.sequences)

    def digest(self) -> str:
        digest = xxhash.xxh3_128()
        for one in self.sequences:
            digest.update(np.concatenate([one.counts, one.tokens, one.targets]).tobytes())
        return digest.hexdigest()

    def describe(self) -> Iterator[str]:
        tokens = f"{sum(self.lengths):,} tokens, of which {self.targets:,} count"
        examples = f"{len(self.sequences):,} example{'s' * (len(self.sequences) > 1)}"
        yield f"{self.name}: {tokens}, in {examples} of up to {max(self.lengths):,}"
        for lines, fate in ((self.left_out, "left out"), (self.cut, "cut into pieces")):
            if lines:
                named = "; ".join(lines[:_LINES_NAMED]) + "; ..." * (len(lines) > _LINES_NAMED)
                count = f"{len(lines):,} records are" if len(lines) > 1 else "1 record is"
                yield f"{self.name}: {count} over --seq-len {self.limit}, and {fate} ({named})"


def examples_of(model: LoadedModel, name: str, records: Iterable[Record], settings: TrainingSettings) -> Examples:
    trained, examples = model.family.trained_context, Examples(name)
    if (settings.seq_len or 0) > trained:
        raise RequestError(f"--seq-len is {settings.seq_len}: use {trained} or less, the model's trained length")
    for place, content in records:
        is_file = isinstance(content, Text) and content.is_whole_file
        examples.limit = limit = settings.seq_len or min(trained, _USUAL_WINDOW if is_file else _USUAL_LENGTH)
        try:
            if isinstance(content, Text):
                found = list(_windows(model, content.text, limit))
                examples.cut += [place] * (len(found) > 1 and not is_file)
            else:
                found = list(map(_example, _answers(model, content, settings.raw, limit)))
            if not all(one.target_count for one in found):
                raise RequestError("it has no token to learn: lengthen it, or remove the record")
        except RequestError as error:
            raise RequestError(f"{name}, {place}: {error}") from None
        if found and all(len(one.tokens) <= limit for one in found):
            examples.sequences += found
        else:
            examples.left_out.append(place)
    if not examples.sequences:
        raise RequestError(f"every record of {name} is over --seq-len {examples.limit}: raise that, or shorten them")
    return examples


def _example(text: Tokens) -> MicroBatch:
    tokens = np.array(text[0], np.int32)
    return MicroBatch(tokens[:-1], np.where(text[1], tokens, NO_TARGET)[1:], np.array([len(tokens) - 1], np.int32))


def _windows(model: LoadedModel, text: str, limit: int) -> Iterator[MicroBatch]:
    """Each has the model's BOS, and begins with the token that the one before ended on."""
    start, tokens = model.tokenizer.prompt_start, model.tokenizer.encode_prompt(text)
    tokens += _end_for(model, tokens[len(start) :])
    for at in range(len(start), max(len(tokens) - 1, len(start) + 1), limit - len(start)):
        window = start + tokens[at : at + limit + 1 - len(start)]
        yield _example((window, [at == len(start) or index > len(start) for index in range(len(window))]))


def _answers(model: LoadedModel, content: Completion | Conversation, is_raw: bool, limit: int) -> list[Tokens]:
    """Each answer follows the very prompt that serving would make for it.

    Turns share an example while each prompt goes on from the last answer. Some templates rewrite earlier turns.
    """
    if isinstance(content, Completion) and (is_raw or not model.template.source):
        prompt = model.tokenizer.encode_prompt(content.prompt)
        answer = _continuation(model, content.prompt, prompt, content.completion)
        answer += _end_for(model, answer)
        return [(prompt + answer, [False] * len(prompt) + [True] * len(answer))]
    if isinstance(content, Completion):
        turns = [{"role": role, "content": text} for role, text in zip(("user", "assistant"), content, strict=True)]
        content = Conversation(Chat(turns), [1])
    found: list[Tokens] = []
    for at in content.counted:
        prompt, answer = _turn(model, content.chat, at)
        if len(prompt) + len(answer) > limit + 1:
            return []
        counts = found.pop()[1] if found and prompt[: len(found[-1][0])] == found[-1][0] else []
        found.append((prompt + answer, counts + [False] * (len(prompt) - len(counts)) + [True] * len(answer)))
    return found


def _turn(model: LoadedModel, chat: Chat, at: int) -> tuple[list[int], list[int]]:
    """The tokens of a message's prompt, and its own up to its end token."""
    template, tokenizer = model.template, model.tokenizer
    text, expected = render_chat(template, chat, chat.messages[:at], tokenizer.adds_space)
    prompt, whole = tokenizer.encode_prompt(text), render_history(template, chat, chat.messages[: at + 1])
    if whole.startswith(text):
        answer = _continuation(model, text, prompt, whole[len(text) :])
    else:
        answer = _beyond(prompt, tokenizer.encode_prompt(whole), tokenizer.vocabulary.end_tokens)
        if answer is None:
            raise RequestError(
                f"the chat template changes what comes before messages[{at}] once that is there: "
                "give another with --chat-template"
            )
        thought = template.format.thought
        if (
            thought
            and expected.start is Start.IN_THOUGHT
            and whole.count(thought.closing) <= text.count(thought.closing)
        ):
            words = template.escaped(chat.messages[at].get("reasoning_content", ""))
            answer = _continuation(model, text, prompt, words + thought.closing) + answer
    end = next((index for index, token in enumerate(answer) if token in tokenizer.vocabulary.end_tokens), None)
    return prompt, answer + _end_for(model, answer) if end is None else answer[: end + 1]


def _beyond(prompt: list[int], whole: list[int], ends: Collection[int]) -> list[int] | None:
    """What `whole` has after the prompt, if the two differ only in how the turn opens or the one before it ends."""
    shared = common_length(np.array(prompt), np.array(whole))
    prompt, whole = prompt[shared:], whole[shared:]
    if len(prompt) > _LONGEST_TURN_OPENING:
        return None
    own, other = (next((at + 1 for at, token in enumerate(one) if token in ends), 0) for one in (prompt, whole))
    return _beyond(prompt[own:], whole[other:], ends) if own and other else whole


def _continuation(model: LoadedModel, text: str, tokens: list[int], more: str) -> list[int]:
    """The tokens of `more`, after a text that has these. Where the two would merge, the text's own tokens stay."""
    tokenizer = model.tokenizer
    if (joint := tokenizer.encode_prompt(text + more))[: len(tokens)] == tokens:
        return joint[len(tokens) :]
    before = "\x01" * tokenizer.adds_space  # takes the space that such a tokenizer adds, and merges with nothing
    return tokenizer.encode(before + more, special=True)[len(tokenizer.encode(before)) :]


def _end_for(model: LoadedModel, tokens: list[int]) -> list[int]:
    """What is needed for them to end."""
    vocabulary = model.tokenizer.vocabulary
    return [] if vocabulary.eos is None or (tokens and tokens[-1] in vocabulary.end_tokens) else [vocabulary.eos]
