"""The engine's types, out of the messages that carry them. What native code would trust is checked."""

import json
from dataclasses import astuple, fields

import numpy as np

from ...engine.arrays import Bytes, Floats, Ints
from ...engine.errors import ModelError, RequestError
from ...engine.features import NO_PROJECTOR, Features
from ...engine.graph.batch import Batch, ImagePart, Limits
from ...engine.graph.formats import FORMATS_BY_ID, type_name
from ...engine.graph.tensors import Header, Tensor
from ...engine.kv_cache.quantization import codec_name
from ...engine.models import Family, load_family
from ...proto import worker_pb2 as pb
from .chunking import Incoming

_OF_THE_PLAN = "address", "next", "previous_identity", "allows_larger", "goal"


def family_of(model: pb.Model) -> Family:
    given = model.features
    features = Features(
        kv_quant=given.kv_quant,
        attention=given.attention,
        expert_cache=given.expert_cache,
        mmproj="" if given.takes_images else NO_PROJECTOR,
        image_tokens=given.image_tokens,
    )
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
    limits = Limits(**{field.name: getattr(load.limits, field.name) for field in fields(Limits)})
    if min(limits.pages, limits.context, limits.rows, limits.sequences) < 1 or min(astuple(limits)) < 0:
        raise ModelError("a stage's limits are not all positive")
    return limits


def layers_of(load: pb.LoadStage, family: Family) -> range:
    if not 0 <= load.first_layer <= load.last_layer < family.layers:
        raise ModelError("a stage names layers that the model does not have")
    return range(load.first_layer, load.last_layer + 1)


def can_serve(held: pb.LoadStage, wanted: pb.LoadStage) -> bool:
    """Whether a stage that was loaded for `held` will do for `wanted`."""

    def essence(load: pb.LoadStage) -> pb.LoadStage:
        rest = pb.LoadStage()
        rest.CopyFrom(load)
        for name in (*_OF_THE_PLAN, *(["limits"] if wanted.allows_larger else [])):
            rest.ClearField(name)  # pyright: ignore[reportArgumentType]
        rest.model.ClearField("key")
        return rest

    have, need = held.limits, wanted.limits
    if bool(have.window_pages) != bool(need.window_pages):  # it would expect another number of block tables
        return False
    if have.host_pages and (have.pages, have.window_pages) != (need.pages, need.window_pages):
        return False  # host pages are numbered on from the others
    is_enough = all(getattr(have, field.name) >= getattr(need, field.name) for field in fields(Limits))
    return is_enough and essence(held) == essence(wanted)


def hidden_of(message: Incoming) -> Floats:
    return ints_of(message.step.hidden if message.hidden is None else message.hidden).view(np.float32)


def image_of(part: pb.ImagePart) -> ImagePart:
    if not (pixels := part.pixels):
        return ImagePart(part.first_row)
    if part.width < 1 or len(pixels) % (3 * part.width):
        raise RequestError("a step's image ends within a row")
    return ImagePart(part.first_row, np.frombuffer(pixels, np.uint8).reshape(-1, part.width, 3))


def next_iteration(step: pb.Step, batch: Batch, tokens: list[int]) -> pb.Step:
    """Of a multi-step decode, for the first stage."""
    return pb.Step(
        address=pb.StageAddress(pipeline=step.address.pipeline, epoch=step.address.epoch, stage=0),
        id=step.id,
        batch=batch.followed_by(tokens).encode(),
        iterations=step.iterations - 1,
        oldest_in_flight=step.oldest_in_flight,
    )


def ints_of(data: bytes | Bytes) -> Ints:
    if len(data) % 4:
        raise RequestError("a step has an array that ends within a number")
    return np.frombuffer(data, np.int32)
