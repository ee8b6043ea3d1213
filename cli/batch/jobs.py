"""Reads and checks a batch's input, all of it before anything is sent."""

import hashlib
import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError, create_model

from ...client.messages import request_message
from ...coordinator.http.schemas import ResponseFormat
from ...engine.errors import RequestError
from ...engine.images import base64_part, bytes_of
from ...engine.requests.json_input import parse_json
from ...engine.requests.request import Options, Prompt, request_of
from ...engine.sampling.params import Sampling

_SAMPLING = {field.name for field in fields(Sampling)}
_TYPES = Options.__annotations__ | Sampling.__annotations__
_TYPES |= {"prompt": str | list[int] | list[dict[str, Any]], "stop": str | list[str], "images": list[str]}
_FIELDS: dict[str, Any] = {name: (kind, None) for name, kind in _TYPES.items()}
_Line = create_model("Line", __config__=ConfigDict(extra="forbid"), **_FIELDS)
_PAIRS = TypeAdapter(list[tuple[int, float]])
_WITHOUT_EFFECT = ("stream", "store", "user", "metadata")
_OTHER_SPELLINGS = {"max_completion_tokens": "max_tokens", "custom_id": "id"}


@dataclass(frozen=True)
class Job:
    line: int
    id: Any
    prompt: Prompt
    sampling: Sampling
    model: str
    options: Options
    digest: str  # of the request, so that a run resumes only from its own answers


def read_jobs(path: Path, model: str, sampling: Sampling, options: Options) -> list[Job]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise RequestError(f"cannot read {path} ({error}): give a JSONL file in UTF-8") from None
    jobs = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            jobs += [_job(number, parse_json(line, "it"), model, sampling, options)] if line.strip() else []
        except RequestError as error:
            raise RequestError(f"{path}, line {number}: {error}") from None
    if not jobs:
        raise RequestError(f'{path} is empty: write a line such as {{"prompt": "Hello"}}')
    return jobs


def _job(line: int, given: Any, model: str, defaults: Sampling, options: Options) -> Job:
    given = {"prompt": given} if isinstance(given, str) else given
    if not isinstance(given, dict):
        raise RequestError("it is not a JSON object: put each request on a line of its own")
    if isinstance(body := given.get("body"), dict):  # a line of OpenAI's batch files
        given = body | {"id": given.get("custom_id"), "raw": "prompt" in body}
    given = {_OTHER_SPELLINGS.get(name, name): value for name, value in given.items() if value is not None}
    identifier, model = given.pop("id", None), str(given.pop("model", model))
    if ("prompt" in given) == ("messages" in given):
        raise RequestError("it needs either prompt or messages: give one of them")
    given["prompt"] = given.pop("messages", given.get("prompt"))
    given = _checked(given)
    prompt = given.pop("prompt")
    if "images" in given:  # never paths: the input may be someone else's
        given["images"] = [bytes_of(base64_part(one), f"images[{index}]") for index, one in enumerate(given["images"])]
    chosen = defaults.chosen() | {name: given.pop(name) for name in _SAMPLING & given.keys()}
    sampling = Sampling(**chosen)
    options = Options(**{**options, **given})
    message = request_message(model, request_of(prompt, sampling, options))
    digest = hashlib.sha256(json.dumps(identifier).encode() + message.SerializeToString(deterministic=True))
    return Job(line, identifier, prompt, sampling, model, options, digest.hexdigest()[:16])


def _checked(given: dict[str, Any]) -> dict[str, Any]:
    """With OpenAI's spellings brought into the clients'."""
    given = {name: value for name, value in given.items() if name not in _WITHOUT_EFFECT}
    alternatives = given.pop("top_logprobs", 0)
    if isinstance(given.get("logprobs"), bool):
        given["logprobs"] = alternatives if given["logprobs"] else None
    try:
        if isinstance(given.get("logit_bias"), list):
            given["logit_bias"] = dict(_PAIRS.validate_python(given["logit_bias"]))
        if "response_format" in given:
            given["json_schema"] = ResponseFormat.model_validate(given.pop("response_format")).schema_to_enforce()
        line = _Line.model_validate(given)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        name = str((error["loc"] or ["response_format"])[0])[:80]
        if error["type"] == "extra_forbidden":
            raise RequestError(f"{name!r} is not a field: see docs/commands.md, and put your own data in id") from None
        raise RequestError(f"{name} is not valid ({error['msg']}): correct it") from None
    return {name: getattr(line, name) for name in given}
