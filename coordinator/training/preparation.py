"""All that can be checked and worked out before a training job takes any worker's memory."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from ...engine.chat.template import ChatTemplate
from ...engine.errors import RequestError
from ...engine.files.lora import peft_layout
from ...engine.files.lora.base_model import fingerprint
from ...engine.files.lora.writing import TrainedAdapter
from ...engine.loaded_model import LoadedModel
from ...engine.training.checkpoint import Checkpoint
from ...engine.training.examples import Examples, examples_of
from ...engine.training.footprint import TrainingFootprint
from ...engine.training.forward import LoraShape
from ...engine.training.optimizer import AdamW
from ...engine.training.records import Record, read_records
from ...engine.training.schedule import Schedule
from ...engine.training.settings import TrainingSettings
from ...proto.convert import set_fields
from ...proto.coordinator_pb2 import TrainStart
from ...proto.training import CHECKPOINT, DATA, EVAL, GGUF_ADAPTER
from ..planning.training import Workload


class PreparedJob:
    def __init__(
        self, start: TrainStart, files: Mapping[str, bytes], name: str, model: LoadedModel, check: Callable[[], None]
    ) -> None:
        """`check` raises if the job is no longer wanted."""
        self.name, self.model, self.settings = name, model, TrainingSettings(**set_fields(start.settings))
        settings, family = self.settings, model.family
        self.shape = LoraShape(settings.rank, settings.alpha, settings.targets)
        self.needs = TrainingFootprint(family, self.shape)
        for weight in (weight for lora in self.needs.loras for weight in lora.names if start.writes_peft):
            peft_layout.module_of(family, weight)
        if start.chat_template:
            model.template = ChatTemplate(model.file.header, model.tokenizer, start.chat_template)
        if DATA not in files:
            raise RequestError("a training job has no data: send that before the start")

        def watched(records: Iterable[Record]) -> Iterator[Record]:
            for record in records:
                check()
                yield record

        def examples(role: str, file: str) -> Examples:
            return examples_of(model, file or role, watched(read_records(file or role, files[role])), settings)

        self.data = examples(DATA, start.data_name)
        self.eval = examples(EVAL, start.eval_name) if EVAL in files else None
        self.schedule = schedule = Schedule(self.data.sequences, settings)
        longest = max(self.data.lengths + (self.eval.lengths if self.eval else []))
        self.workload = Workload(longest, schedule.step_examples, schedule.batch_size)
        self._fingerprint = fingerprint(family, model.file)
        job = {"model": self._fingerprint, **asdict(settings), "data": self.data.digest()}
        self.checkpoint = Checkpoint(job, AdamW.start(self.needs.loras, settings.seed))
        if CHECKPOINT in files:
            self.checkpoint.resume(files[CHECKPOINT])

    def adapter_files(self, as_peft: bool) -> dict[str, bytes]:
        parameters = self.checkpoint.optimizer.parameters
        if np.abs(parameters).max() * max(1, self.settings.alpha / self.settings.rank) > np.finfo(np.float16).max:
            raise RequestError("the adapter's weights have grown too large to be served: lower --lr or --alpha")
        matrices = {
            weight: pair
            for lora in self.needs.loras
            for weight, pair in zip(lora.names, lora.matrices(parameters), strict=True)
        }
        base_name = self.model.file.header.value("general.name", str, "") or self.name
        adapter = TrainedAdapter(self.model.family, matrices, self.settings.alpha, base_name, self._fingerprint)
        with TemporaryDirectory() as folder:
            adapter.write_peft(Path(folder)) if as_peft else adapter.write_gguf(Path(folder, GGUF_ADAPTER))
            return {path.name: path.read_bytes() for path in Path(folder).iterdir()}
