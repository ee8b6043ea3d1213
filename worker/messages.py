"""The engine's types, out of the messages that carry them. What native code would trust is checked."""

import json
from dataclasses import asdict

import numpy as np

from ..engine.batch import Batch, Limits
from ..engine.cache_codec import codec_name
from ..engine.errors import ModelError, RequestError
from ..engine.features import Features
from ..engine.formats import FORMATS_BY_ID, type_name
from ..engine.models import Family, load_family
from ..engine.tensors import Bytes, Floats, Header, Ints, Tensor
from ..proto import worker_pb2 as pb
from .parcels import Incoming

_OF_THE_PLAN = "address", "next_worker", "next_address", "next_identity", "previous_identity", "allows_larger", "goal"


def family_of(model: pb.Model) -> Family:
    given = model.features
    features = Features(kv_quant=given.kv_quant, attention=given.attention, expert_cache=given.expert_cache)
    family = load_family(header_of(model), features)
    family.cache_types = {layer: codec_name(name) for layer, name in given.cache_types.items()}
    return family


def header_of(model: pb.Model) -> Header:
    if unknown := {info.type for info in model.tensors} - FORMATS_BY_ID.keys():
        raise ModelError(f"this worker does not know the weight type {type_name(min(unknown))}: upgrade it")
    tensors = {info.name: Tensor(info.name, FORMATS_BY_ID[info.type], tuple(info.shape)) for info in model.tensors}
    for tensor in tensors.values():
        is_sized = tensor.shape and min(tensor.shape) > 0 and max(tensor.columns, tensor.rows) < 2**31
        if not is_sized or tensor.columns % tensor.format.block_values:
            raise ModelError(f"the tensor {tensor.name[:200]} has an impossible shape: download or convert it again")
    return Header(json.loads(model.metadata_json), tensors)


def limits_of(load: pb.LoadStage) -> Limits:
    if min(load.pages, load.context, load.rows, load.sequences) < 1 or min(load.states, load.host_pages) < 0:
        raise ModelError("a stage's limits are not all positive")
    return Limits(load.pages, load.context, load.rows, load.sequences, load.states, load.host_pages)


def layers_of(load: pb.LoadStage, family: Family) -> range:
    if not 0 <= load.first_layer <= load.last_layer < family.layers:
        raise ModelError("a stage names layers that the model does not have")
    return range(load.first_layer, load.last_layer + 1)


def can_serve(held: pb.LoadStage, wanted: pb.LoadStage) -> bool:
    """Whether a stage that was loaded for `held` will do for `wanted`."""
    limits = asdict(Limits(0, 0))

    def essence(load: pb.LoadStage) -> pb.LoadStage:
        rest = pb.LoadStage()
        rest.CopyFrom(load)
        for name in (*_OF_THE_PLAN, *(limits if wanted.allows_larger else ())):
            rest.ClearField(name)  # pyright: ignore[reportArgumentType]
        rest.model.ClearField("key")
        return rest

    if held.host_pages and held.pages != wanted.pages:  # host pages are numbered on from the others
        return False
    return essence(held) == essence(wanted) and all(getattr(held, name) >= getattr(wanted, name) for name in limits)


def batch_of(step: pb.Step) -> Batch:
    counts = ints_of(step.counts)
    return Batch(
        sequences=ints_of(step.sequences),
        counts=counts,
        positions=ints_of(step.positions),
        outputs=ints_of(step.outputs),
        page_table=_rows(step.page_table, len(step.page_table) // max(4, 4 * len(counts))),
        tokens=ints_of(step.tokens),
        copies=_rows(step.copies, 2),
        states=ints_of(step.states),
        state_copies=_rows(step.state_copies, 2),
        adapters=ints_of(step.adapters),
    )


def hidden_of(parcel: Incoming) -> Floats:
    return ints_of(parcel.step.hidden if parcel.hidden is None else parcel.hidden).view(np.float32)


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
        adapters=step.adapters,
        tokens=np.array(tokens, np.int32).tobytes(),
        laps=step.laps - 1,
        oldest_in_flight=step.oldest_in_flight,
    )


def ints_of(data: bytes | Bytes) -> Ints:
    if len(data) % 4:
        raise RequestError("a step has an array that ends within a number")
    return np.frombuffer(data, np.int32)


def _rows(data: bytes, width: int) -> Ints:
    if width < 1 or len(data) % (4 * width):
        raise RequestError("a step has a table whose rows differ in length")
    return ints_of(data).reshape(-1, width)
