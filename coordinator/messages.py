"""The messages that workers are sent, out of the engine's and the scheduler's types."""

import json
from dataclasses import asdict

import numpy as np

from ..engine.batch import Batch
from ..engine.files.gguf_file import GgufFile
from ..engine.files.gguf_parser import StringArray
from ..proto import worker_pb2 as pb
from ..proto.coordinator_pb2 import Sampling
from .generation import Generation
from .steps import Step


def model_message(key: str, name: str, file: GgufFile) -> pb.Model:
    metadata = {
        key: value.tolist() if isinstance(value, np.ndarray) else value
        for key, value in file.header.metadata.items()
        if not key.startswith("tokenizer.") and not isinstance(value, StringArray)
    }
    tensors = [pb.TensorInfo(name=t.name, type=t.format.type_id, shape=t.shape) for t in file.header.tensors.values()]
    return pb.Model(
        key=key, name=name, metadata_json=json.dumps(metadata), tensors=tensors, file_identity=file.identity
    )


def step_message(address: pb.StageAddress, step: Step, oldest_in_flight: int) -> pb.Step:
    batch = Batch.of(step.chunks, step.copies, step.state_copies)
    return pb.Step(
        address=address,
        id=step.id,
        sequences=batch.sequences.tobytes(),
        counts=batch.counts.tobytes(),
        positions=batch.positions.tobytes(),
        outputs=batch.outputs.tobytes(),
        page_table=batch.page_table.tobytes(),
        tokens=batch.tokens.tobytes(),
        copies=batch.copies.tobytes(),
        states=batch.states.tobytes(),
        state_copies=batch.state_copies.tobytes(),
        adapters=batch.adapters.tobytes(),
        laps=step.laps,
        oldest_in_flight=oldest_in_flight,
        begin_sampling=[_sampler_setup(sequence.owner) for sequence in step.begin_sampling],
        end_sampling=step.end_sampling,
    )


def _sampler_setup(generation: Generation) -> pb.SamplerSetup:
    return pb.SamplerSetup(
        sequence=generation.sequence.id,
        sampling=Sampling(**asdict(generation.sampling)),
        history=generation.sequence.tokens,
        prompt_length=generation.prompt_length,
        end_tokens=generation.answer.end_tokens,
        grammar=generation.grammar,
    )
