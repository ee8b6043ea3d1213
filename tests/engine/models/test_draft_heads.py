"""Draft heads in files that llama.cpp's converter wrote, against llama.cpp's stored logits."""

import shutil
import tarfile
from itertools import pairwise

import numpy as np
import pytest
from layerline.coordinator.config.load import open_model
from layerline.coordinator.config.schema import ModelPolicy
from layerline.engine import LayerlineError, Sampling
from layerline.engine.graph.batch import NO_TOKEN, Batch, Chunk, Limits
from layerline.engine.models.draft_head import usable_draft_head
from layerline.engine.runtime.stage import Stage
from layerline.engine.sampling.on_device import draws_of
from layerline.engine.sampling.sampler import Sampler
from layerline.engine.sampling.verify import sample_batch

from support.changed_files import rewritten
from support.converted_families import TOKENS
from support.draft_heads import ARCHIVE, BESIDE, DRAFTS, INSIDE
from support.family_checks import stepped_logits, tolerance_of
from support.numbers import NATIVE_BACKENDS, backend, needs_cuda, squared_error

LIMITS = Limits(pages=6, context=96, rows=64, states=2)
LENGTH = len(TOKENS) - DRAFTS


@pytest.fixture(scope="module")
def heads(tmp_path_factory):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("heads"), filter="data")
    return folder


def opened(path, **settings):
    return open_model(ModelPolicy(source=str(path), **settings))


def head_logits(model, backend_name, cut):
    """(the model's at the text's end, the head's). Another text shares each step. The last ends in a wrong draft."""
    family, where = model.family, backend(backend_name, 1)
    first = [Stage(family, range(cut), where, model.file, LIMITS)] if cut else []
    last = Stage(family, range(cut, family.layers), where, model.file, LIMITS, usable_draft_head(family))
    for at, (start, stop) in enumerate(pairwise([0, 33, LENGTH - 3, LENGTH - 2, LENGTH + 1])):
        is_last = stop > LENGTH
        tokens = [*TOKENS[start:LENGTH], 5] if is_last else TOKENS[start:stop]
        own = Chunk(0, tokens, start, [4, 1, 3], 3 * is_last, 0, next_token=TOKENS[stop])
        batch, values = Batch.of([Chunk(1, [7 + at], at, [2], 1, 1), own]), None
        for stage in *first, last:
            values = stage.forward(batch, values)
        values = values.copy()
        sequences, logits_after = last.head.follow(batch, [8, *TOKENS[start + 1 : stop], NO_TOKEN] if is_last else [8])
    assert sequences == [1, 0]
    logits = np.stack([logits_after([9, token])[1].copy() for token in TOKENS[LENGTH:]])
    for stage in *first, last:
        stage.close()
    return values[2], logits


@pytest.mark.parametrize("backend_name", ["reference", *NATIVE_BACKENDS])
@pytest.mark.parametrize("name", [*INSIDE, *BESIDE])
def test_three_drafts_have_the_logits_of_llama_cpp_and_the_model_keeps_its_own(heads, name, backend_name):
    model, expected = opened(heads / f"{name}.gguf"), np.load(heads / f"{name}.npy")
    latest_cut = max(cut for cut in model.family.legal_cuts if cut <= usable_draft_head(model.family).first_layer)
    plain = stepped_logits(model.file.path, TOKENS[:LENGTH], backend_name)[-1]
    # The converter always writes DeepSeek V4's eh_proj as Q8_0, so llama.cpp has rounded its input to 8 bits.
    tolerance = 5e-4 if name == "deepseek4" else 2 * tolerance_of(backend_name)
    assert latest_cut > 0
    for cut in 0, latest_cut:
        own, drafted = head_logits(model, backend_name, cut)
        assert max(map(squared_error, drafted, expected)) < tolerance, cut
        assert np.array_equal(own, plain) if backend_name == "cpu" else squared_error(own, plain) < tolerance_of("cuda")


@needs_cuda
def test_cuda_still_runs_ahead_to_the_same_text_beside_a_head(heads):
    model = opened(heads / "qwen35.gguf")

    def text(head):
        stage = Stage(model.family, range(4), backend("cuda"), model.file, LIMITS, head)
        samplers, batch, tokens = (
            {0: Sampler(Sampling(seed=1), TOKENS[:9])},
            Batch.of([Chunk(0, TOKENS[:9], 0, [3], 1, 0)]),
            [],
        )
        while not stage.can_draw(batch):
            tokens += sample_batch(samplers, batch, stage.logits(batch)).tokens
            assert not head or stage.head.drafts(batch, tokens[-1:], samplers, 2)[0]
            batch = batch.followed_by(tokens[-1:])
        assert stage.can_run_ahead
        device = stage.start_drawing(batch, None, draws_of([samplers[0]]), steps=2)
        device.draw_again()
        tokens += [*device.drawn(), *device.drawn()]
        stage.close()
        return tokens

    assert text(usable_draft_head(model.family)) == text(None)


def test_a_head_is_named_or_left_out(heads, tmp_path):
    model = shutil.copy(heads / "gemma4.gguf", tmp_path)
    assert not usable_draft_head(opened(model).family)
    assert usable_draft_head(opened(model, draft=str(heads / "mtp-gemma4.gguf")).family)
    with pytest.raises(LayerlineError, match="for another model"):
        opened(heads / "qwen35.gguf", draft=str(heads / "mtp-gemma4.gguf"))
    for draft in "none", "ngram":
        assert not any(usable_draft_head(opened(heads / f"{n}.gguf", draft=draft).family) for n in ("qwen35", "gemma4"))


def test_a_head_that_is_damaged_or_another_models_stops_nothing(heads, tmp_path):
    def narrow(metadata, arrays):
        arrays["blk.4.nextn.eh_proj.weight"] = arrays["blk.4.nextn.eh_proj.weight"][:32]

    assert not usable_draft_head(opened(rewritten(heads / "qwen35.gguf", tmp_path / "narrow.gguf", narrow)).family)
    model, head = shutil.copy(heads / "deepseek4.gguf", tmp_path), tmp_path / "mtp-deepseek4.gguf"
    whole = (heads / head.name).read_bytes()
    for content in b"", whole[:-100], *((heads / f"mtp-{name}.gguf").read_bytes() for name in ("qwen4exp", "gemma4")):
        head.write_bytes(content)
        assert not usable_draft_head(opened(model).family)
    head.write_bytes(whole)
    assert usable_draft_head(opened(model).family)


def test_a_head_whose_weights_are_not_numbers_drafts_nothing_and_spoils_nothing(heads, tmp_path):
    def spoil(metadata, arrays):
        arrays["blk.4.nextn.eh_proj.weight"][:] = np.nan

    model = opened(rewritten(heads / "qwen35.gguf", tmp_path / "nan.gguf", spoil))
    stage = Stage(model.family, range(4), backend("cpu", 1), model.file, LIMITS, usable_draft_head(model.family))
    for position, expected in enumerate(stepped_logits(model.file.path, TOKENS[:6])):
        batch = Batch.of([Chunk(0, [TOKENS[position]], position, [0], 1, 0)])
        assert np.array_equal(stage.forward(batch)[0], expected)
        assert stage.head.drafts(batch, [1], {0: Sampler(Sampling(), [1])}, 3) == {0: []}
