"""The messages that workers are sent, out of the engine's and the scheduler's types."""

import json
from array import array
from collections.abc import Iterable

import numpy as np
import xxhash

from ...engine.errors import ModelError
from ...engine.graph.batch import Batch, ImagePart
from ...engine.graph.tensors import StringArray, tensor_digest
from ...engine.loaded_model import LoadedModel
from ...engine.models.lora import is_adapters
from ...engine.scheduling.sequence import ScheduledStep
from ...proto import worker_pb2 as pb
from ...proto.coordinator_pb2 import Sampling
from ...proto.net.channels import MAX_HIDDEN_BYTES
from .generation import Generation

_SAMPLING_FIELDS = set(Sampling.DESCRIPTOR.fields_by_name) - {"logit_bias"}


def model_message(key: str, name: str, model: LoadedModel) -> pb.Model:
    file, features = model.file, model.features
    metadata = {
        key: value.tolist() if isinstance(value, np.ndarray) else value
        for key, value in file.header.metadata.items()
        if not key.startswith("tokenizer.") and not isinstance(value, StringArray)
    }
    tensors = [pb.TensorInfo(name=t.name, type=t.format.type_id, shape=t.shape) for t in file.header.tensors.values()]
    adapters = (tensor_digest(file, tensor) for tensor in file.header.tensors.values() if is_adapters(tensor))
    head = [xxhash.xxh3_128_hexdigest(model.head_file.identity.encode())] if model.head_file else []
    message = pb.Model(
        key=key,
        name=name,
        metadata_json=json.dumps(metadata),
        tensors=tensors,
        file_identity=file.identity,
        additions=" ".join([*adapters, *head, model.mmproj.identity if model.mmproj else ""]).strip(),
        features=pb.Features(
            kv_quant=features.kv_quant,
            cache_types=model.family.cache_types,
            attention=features.attention,
            expert_cache=features.expert_cache,
            takes_images=bool(model.family.projector),
            image_tokens=features.image_tokens,
        ),
    )
    if message.ByteSize() > MAX_HIDDEN_BYTES:
        raise ModelError(f"the header of {name} is too large to send to a worker: remove its unneeded keys")
    return message


def step_message(
    address: pb.StageAddress, step: ScheduledStep, starting: Iterable[Generation], oldest_in_flight: int
) -> pb.Step:
    """`starting` has the generation of each sequence that begins sampling."""
    return pb.Step(
        address=address,
        id=step.id,
        batch=Batch.of(step.chunks, step.copies).encode(),
        iterations=step.iterations,
        head_drafts=step.head_drafts,
        oldest_in_flight=oldest_in_flight,
        begin_sampling=map(_sampler_setup, starting),
        end_sampling=step.end_sampling,
        image=step.image and _image_part(step.image),
    )


def _image_part(part: ImagePart) -> pb.ImagePart:
    if part.pixels is None:
        return pb.ImagePart(first_row=part.first_row)
    return pb.ImagePart(first_row=part.first_row, pixels=part.pixels.tobytes(), width=part.pixels.shape[1])


def _sampler_setup(generation: Generation) -> pb.SamplerSetup:
    return pb.SamplerSetup(
        sequence=generation.sequence.id,
        sampling=Sampling(**{name: getattr(generation.sampling, name) for name in _SAMPLING_FIELDS}),
        history=array("i", generation.sequence.tokens).tobytes(),
        biased_tokens=generation.logit_bias.tokens.tobytes(),
        biases=generation.logit_bias.values.tobytes(),
        prompt_length=generation.prompt_length,
        pause_tokens=generation.answer.end_tokens,
        grammar=generation.grammar,
        thinking=generation.thinking and pb.ThinkingBudget(**vars(generation.thinking)),
    )
