"""What ops and families declare about their data."""

from dataclasses import replace

import numpy as np
import pytest
from layerline.coordinator.config.schema import ModelPolicy
from layerline.coordinator.planning.demand import Demand
from layerline.coordinator.planning.placement import check_policy, place
from layerline.coordinator.planning.supply import Node, Speed, Supply
from layerline.engine import Features, Lora
from layerline.engine.errors import ModelError
from layerline.engine.graph import ops
from layerline.engine.graph.batch import Batch, Chunk, Limits
from layerline.engine.graph.rope import NO_ROPE
from layerline.engine.loaded_model import LoadedModel
from layerline.engine.models import load_family
from layerline.engine.models.qwen import Qwen3
from layerline.engine.runtime.stage import Stage

from support.adapters import write_adapter
from support.converted_families import SPARSE
from support.numbers import backend


class Watched(dict):
    """Buffers' values, and a note of which are read."""

    def __getitem__(self, buffer):
        self.read.add(buffer)
        return super().__getitem__(buffer)


def test_every_op_reads_and_writes_just_what_it_declares(every_layer_model, converted, families, tmp_path):
    adapted = LoadedModel(converted("llama-biased"), Features(lora=Lora(write_adapter("everything", tmp_path))))
    batch, seen = Batch.of([Chunk(0, range(256), 0, range(8), 1, 0)]), set()
    others = (
        LoadedModel(families / f"{name}.gguf")
        for name in ("gemma4", "gemma4-small", "deepseek-v3", "nemotron_h_moe-latent", *SPARSE)
    )
    for model in LoadedModel(every_layer_model, Features(attention="sinks:4,20")), adapted, *others:
        program = model.family.program(range(model.family.layers))
        reference, values = backend("reference").compile(program, model.file, Limits(30, 960, states=1)), Watched()
        if program.lookup:
            values[program.lookup.out] = np.ones((batch.rows, program.lookup.out.width), np.float32)
        for op in program.ops:
            values.read, before = set(), {buffer: (value, value.copy()) for buffer, value in values.items()}
            reference._apply(op, batch, values)
            assert values.read == set(op.flow.inputs), op
            kept = {b for b, (old, copy) in before.items() if values[b] is old and np.array_equal(old, copy)}
            assert values.keys() - kept <= set(op.flow.writes), op
            assert kept.isdisjoint(op.flow.writes[:1]) or getattr(op, "rope", None) == NO_ROPE, op
            seen.add(type(op))
    assert seen == set(ops.Op.__args__)


class SharedCaches(Qwen3):
    """Its odd layers attend to the keys and values of the layer before."""

    def attention(self, index):
        steps = super().attention(index)
        return [
            replace(op, cache=replace(op.cache, layer=index // 2 * 2)) if isinstance(op, ops.Attention) else op
            for op in steps
        ]


def test_layers_that_share_a_cache_are_never_cut_apart(tiny_model):
    model = LoadedModel(tiny_model)
    family = SharedCaches(model.file.header, Features())
    assert (family.legal_cuts, model.family.legal_cuts) == ({0, 2, 4, 6}, set(range(7)))
    supply = Supply(tuple(Node(name, 0, "cpu", "", 10**9, Speed(1e6, 1e6), 64) for name in "ab"))

    def cut(one):
        return place(Demand(one), ModelPolicy(source="m"), supply, use_all=True).replicas[0].stages[0].layers.stop

    assert cut(model.family) == 3 and cut(family) in (2, 4)
    pins = [{"worker": "a", "layers": "0-2"}, {"worker": "b", "layers": "3-5"}]
    with pytest.raises(ModelError, match=r"cannot start at layer 3.*cut before layer [24]"):
        check_policy(Demand(family), ModelPolicy(source="m", stages=pins))
    with pytest.raises(ModelError, match="cannot start at layer 3"):
        Stage(family, range(3, 6), backend("cpu"), model.file, Limits(1, 32))


def test_heads_may_be_given_for_each_layer(tiny_hybrid):
    header = LoadedModel(tiny_hybrid).file.header

    def program(kv_heads):
        metadata = {**header.metadata, "qwen35.attention.head_count_kv": kv_heads}
        return load_family(replace(header, metadata=metadata)).program(range(6))

    assert program(np.array([0, 0, 0, 2, 0, 0], np.int32)) == program(2)
    for wrong, phrase in ([2, 2, 2, 0, 2, 2], "no tensor blk.3"), ([2, 2], "count for each layer"):
        with pytest.raises(ModelError, match=phrase):
            program(np.array(wrong))
