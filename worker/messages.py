"""The engine's types, out of the messages that carry them."""

import json

import numpy as np

from ..engine.batch import Batch, Limits
from ..engine.errors import ModelError
from ..engine.formats import FORMATS_BY_ID, type_name
from ..engine.tensors import Floats, Header, Ints, Tensor
from ..proto import worker_pb2 as pb


def header_of(model: pb.Model) -> Header:
    if unknown := {info.type for info in model.tensors} - FORMATS_BY_ID.keys():
        raise ModelError(f"this worker does not know the weight type {type_name(min(unknown))}: upgrade it")
    tensors = {info.name: Tensor(info.name, FORMATS_BY_ID[info.type], tuple(info.shape)) for info in model.tensors}
    return Header(json.loads(model.metadata_json), tensors)


def limits_of(load: pb.LoadStage) -> Limits:
    return Limits(load.pages, load.context, load.rows, load.sequences, load.states)


def batch_of(step: pb.Step) -> Batch:
    counts = _ints(step.counts)
    return Batch(
        sequences=_ints(step.sequences),
        counts=counts,
        positions=_ints(step.positions),
        outputs=_ints(step.outputs),
        page_table=_ints(step.page_table).reshape(len(counts), -1),
        tokens=_ints(step.tokens),
        copies=_ints(step.copies).reshape(-1, 2),
        states=_ints(step.states),
        state_copies=_ints(step.state_copies).reshape(-1, 2),
    )


def hidden_of(step: pb.Step) -> Floats:
    return np.frombuffer(step.hidden, np.float32)


def next_lap(step: pb.Step, batch: Batch, tokens: list[int]) -> pb.Step:
    """The decode step that follows one in which every sequence got a token."""
    return pb.Step(
        address=pb.StageAddress(pipeline=step.address.pipeline, epoch=step.address.epoch, stage=0),
        id=step.id,
        sequences=step.sequences,
        counts=step.outputs,
        positions=(batch.positions + batch.counts).tobytes(),
        outputs=step.outputs,
        page_table=step.page_table,
        states=step.states,
        tokens=np.array(tokens, np.int32).tobytes(),
        laps=step.laps - 1,
    )


def _ints(data: bytes) -> Ints:
    return np.frombuffer(data, np.int32)
