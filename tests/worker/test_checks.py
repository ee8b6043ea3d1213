"""What a worker makes of steps and loads that are out of place, repeated or malformed."""

from dataclasses import replace
from queue import SimpleQueue

import numpy as np
import pytest
from layerline.coordinator.serving.wire import model_message
from layerline.engine.backends.detect import Choice, open_backend
from layerline.engine.errors import AccessError
from layerline.engine.graph.batch import Batch, Chunk
from layerline.engine.loaded_model import LoadedModel
from layerline.proto import worker_pb2 as pb
from layerline.worker.devices import Devices
from layerline.worker.execution.registry import StageRegistry
from layerline.worker.services import Services
from layerline.worker.weights.copies import LocalCopies
from layerline.worker.weights.store import WeightStore

from conftest import TINY
from support.numbers import ints

ADDRESS = pb.StageAddress(pipeline="p", epoch=1, stage=1)


def step(encoded=None, **changes):
    """`changes` are to the fields of the step, or of its batch."""
    arrays = {name: np.array(changes.pop(name), np.int32) for name in changes.keys() & Batch.__annotations__}
    fields = {"hidden": np.ones(TINY.width, np.float32).tobytes(), "id": 1, "iterations": 1, "number": 1}
    fields |= {"begin_sampling": [pb.SamplerSetup(sequence=1, history=ints(5), prompt_length=1)]}
    data = replace(Batch.of([Chunk(1, [5], 0, [0])]), **arrays).encode()
    return pb.Step(address=ADDRESS, batch=encoded(data) if encoded else data, **fields | changes)


class LastStage:
    def __init__(self, path, change=lambda load: None):
        model, self.events, self.stages = LoadedModel(path), SimpleQueue(), StageRegistry()
        devices = Devices([open_backend(Choice(pin="cpu", threads=1))[0]], [], None, None, (), None)
        services = Services(
            devices,
            WeightStore(None, None, LocalCopies([path])),
            self.events.put,
            None,
            None,
            lambda device_index: None,
        )
        load = pb.LoadStage(address=ADDRESS, model=model_message("p", "m", model), first_layer=3, last_layer=5)
        load.MergeFrom(
            pb.LoadStage(limits=pb.Limits(pages=2, context=64, rows=4, sequences=2), previous_identity="before")
        )
        change(load)
        self.stages.obey(pb.WorkerOrder(load=load), services)

    def next_outcome(self):
        """A failure's reason, or the id of a step that has succeeded."""
        while True:
            event = self.events.get(timeout=60)
            if event.report.failure or event.HasField("result"):
                return (
                    event.report.failure
                    or "".join(f.reason for f in event.result.failures.values())
                    or event.result.step
                )


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"block_table": [[[2]]]}, "page outside"),
        ({"block_table": [[[-1]]]}, "page outside"),
        ({"block_table": [[[0, 0]]]}, "page outside"),
        ({"block_table": np.zeros((1, 0, 1))}, "positions lie outside"),
        ({"copies": [[0, 0, 9]]}, "copies a page or a state outside"),
        ({"copies": [[1, 0, 1]]}, "copies a page or a state outside"),
        ({"copies": [[2, 0, 7]]}, "copies a page or a state outside"),
        ({"copies": [[3, 0, 0]]}, "copies a page or a state outside"),
        ({"copies": [[0, 1]]}, "copies a page or a state outside"),
        ({"positions": [32]}, "positions lie outside"),
        ({"positions": [-1]}, "positions lie outside"),
        ({"outputs": [2]}, "positions lie outside"),
        ({"counts": [5], "tokens": range(5)}, "more rows"),
        ({"counts": []}, "differ in length"),
        ({"adapters": []}, "differ in length"),
        ({"states": [0]}, "state outside"),
        ({"tokens": [TINY.vocabulary]}, "outside the vocabulary"),
        ({"hidden": bytes(8)}, "do not match its rows"),
        ({"hidden": bytes(7)}, "ends within a number"),
        ({"encoded": lambda data: data[:-1]}, "do not match their shapes"),
        ({"encoded": lambda data: data + bytes(4)}, "do not match their shapes"),
        ({"encoded": lambda data: data[:8]}, "do not match their shapes"),
        ({"encoded": lambda data: ints(-1) + data[4:]}, "do not match their shapes"),
        ({"encoded": lambda data: ints(2**31 - 1) + data[4:]}, "do not match their shapes"),
        ({"begin_sampling": [pb.SamplerSetup(sequence=1, history=ints(-4))]}, "outside the vocabulary"),
    ],
)
def test_a_malformed_step_is_reported_and_never_run(tiny_model, changes, phrase):
    worker = LastStage(tiny_model)
    worker.stages.receive(step(**changes), "before")
    assert phrase in worker.next_outcome()
    worker.stages.free_all()


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (lambda load: setattr(load, "last_layer", 6), "layers that the model does not have"),
        (lambda load: setattr(load, "device_index", -1), "device that this worker does not have"),
        (lambda load: setattr(load.limits, "pages", -1), "limits"),
        (lambda load: load.model.tensors[0].shape.insert(0, -32), "impossible shape"),
    ],
)
def test_a_malformed_load_is_reported(tiny_model, change, phrase):
    assert phrase in LastStage(tiny_model, change).next_outcome()


def test_steps_come_only_from_the_stage_before_and_each_runs_once(tiny_model):
    worker = LastStage(tiny_model)
    with pytest.raises(AccessError):
        worker.stages.receive(step(id=9), "another member")
    for number in (1, 2, 1, 2, 3):  # a link sends again what it has kept
        worker.stages.receive(step(id=number, number=number), "before")
    assert [worker.next_outcome() for _ in range(3)] == [1, 2, 3]
    worker.stages.receive(step(id=5, number=5), "before")
    assert "a step was lost" in worker.next_outcome()
    worker.stages.free_all()
