"""Checkpoints that are damaged, or of another job."""

import numpy as np
import pytest
from layerline.engine.errors import RequestError
from layerline.engine.training.checkpoint import Checkpoint
from layerline.engine.training.optimizer import AdamW

JOB = {"model": "m", "seq_len": None, "raw": True, "data": "d"}
STORED = Checkpoint(JOB, AdamW(np.random.default_rng(0).random((3, 500), np.float32)), [0.1 + 0.2], {0: 2.5})


def resumed(data, /, **changes):
    (checkpoint := Checkpoint(JOB | changes, AdamW(np.zeros((3, 500), np.float32)))).resume(data)
    return checkpoint


def test_only_a_whole_checkpoint_of_the_same_job_is_taken_up():
    data = STORED.encode()
    assert resumed(data).encode() == data and resumed(data).eval_losses == {0: 2.5}
    for damaged in b"", data[:-9], data[:3000] + bytes(8) + data[3008:]:
        with pytest.raises(RequestError, match="the checkpoint is damaged"):
            resumed(damaged)
    with pytest.raises(RequestError, match="from a later release"):
        resumed(data.replace(b'"version": 1', b'"version": 2'))
    said = {
        "model": "with another model",
        "data": "with other data",
        "seq_len": "without --seq-len",
        "raw": "with --raw",
    }
    for name, words in said.items():
        with pytest.raises(RequestError, match=f"was made {words}"):
            resumed(data, **{name: 0})
