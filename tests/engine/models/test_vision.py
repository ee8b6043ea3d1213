"""Models that see: small random ones from llama.cpp's converter, against the stored logits of transformers."""

import re

import numpy as np
import pytest
from layerline.coordinator.planning.demand import Demand
from layerline.engine import Features, LayerlineError, Sampling, prompt_images
from layerline.engine.errors import OverloadedError, PromptTooLongError, RequestError
from layerline.engine.graph.footprint import footprint
from layerline.engine.graph.formats import Q8_0
from layerline.engine.graph.tensors import Tensor, read_floats
from layerline.engine.loaded_model import LoadedModel
from layerline.engine.models.vision.derived import ZEROS, DerivedTensors, gathered_rows
from layerline.engine.models.vision.projector import Size
from layerline.engine.prepare import prepare
from layerline.engine.requests.request import Chat, Request
from layerline.engine.runtime.offload import OffloadingBackend
from PIL import Image

from support.changed_files import rewritten
from support.encoder_models import GEMMA4_ROWS, VISION, pictures, png, question
from support.family_checks import tolerance_of
from support.numbers import NATIVE_BACKENDS, RandomTensors, backend, squared_error
from support.scheduled import Scheduled


def opened(encoders, name, **features):
    rows = GEMMA4_ROWS if name.startswith("gemma4") else 0
    defaults = {"mmproj": str(encoders / f"mmproj-{name}.gguf"), "image_tokens": rows}
    return LoadedModel(encoders / f"{name}.gguf", Features(**defaults | features))


def sequence_of(model, messages, tenant=""):
    sequence = prepare(model, Request(prompt=Chat(messages)), 1024, tenant).new_sequence(Sampling())
    sequence.tenant = tenant
    return sequence


def error_of(model, golden, *settings):
    sequence = sequence_of(model, question())
    assert sequence.tokens == golden["prompt"].tolist()
    with Scheduled(model, *settings) as running:
        (logits,) = running.run([sequence], [golden["answer"].tolist()])
    return max(map(squared_error, logits, golden["logits"]))


@pytest.mark.parametrize("backend_name", ["reference", *NATIVE_BACKENDS])
@pytest.mark.parametrize("name", VISION)
def test_logits_after_two_pictures_match_transformers_unsplit_and_split(encoders, name, backend_name):
    model, golden = opened(encoders, name), np.load(encoders / f"{name}.npz")
    cuts = sorted(model.family.legal_cuts)[1:-1]
    assert cuts
    for chosen in (), cuts:
        assert error_of(model, golden, backend_name, chosen) < tolerance_of(backend_name), chosen


@pytest.mark.parametrize("name", ["gemma3", "qwen35", "idefics3"])
def test_prompts_with_pictures_share_steps_and_nothing_else(encoders, name):
    model, (first, second) = opened(encoders, name), pictures()
    chats = [question(first), [{"role": "user", "content": "Hi" * 40}], question(second, first), question(second)]
    answers = [[65 + at] * 12 for at in range(len(chats))]
    with Scheduled(model, "cpu", (1,), 24) as running:
        together = running.run([sequence_of(model, chat, str(at)) for at, chat in enumerate(chats)], answers)
        tiles = sum(len(sequence_of(model, chat).tiles) for chat in chats)
        assert running.encoded_tiles == tiles
        assert any(step.image and len(step.chunks) > 1 for step in running.steps)
    for chat, answer, logits in zip(chats, answers, together, strict=True):
        with Scheduled(model, "cpu", (), 200) as alone:
            assert np.array_equal(alone.run([sequence_of(model, chat)], [answer])[0], logits)


@pytest.mark.parametrize("name", ["gemma3", "qwen35", "idefics3"])
def test_a_follow_up_encodes_nothing_and_another_picture_shares_nothing(encoders, name):
    model, picture = opened(encoders, name), pictures()[0]
    (other := picture.copy()).putpixel((99, 69), (0, 0, 0))
    turn = [{"role": "user", "content": [{"type": "image", "data": png(picture)}]}]
    follow_up = [*turn, {"role": "assistant", "content": "No"}, {"role": "user", "content": "Why?"}]
    changed = [{"role": "user", "content": [{"type": "image", "data": png(other)}]}]
    with Scheduled(model) as running:
        sequences = [sequence_of(model, chat) for chat in (turn, changed, follow_up)] + [sequence_of(model, turn, "b")]
        results = [(running.run([one], [[70, 71]])[0], running.encoded_tiles) for one in sequences]
    count = len(sequences[0].tiles)
    assert [encoded for _, encoded in results] == [count, 2 * count, 2 * count, 3 * count]
    assert sequences[1].reused <= sequences[1].tiles[0].start
    with Scheduled(model) as fresh:
        assert np.array_equal(fresh.run([sequence_of(model, follow_up)], [[70, 71]])[0], results[2][0])


def test_whole_pictures_get_through_when_the_window_pages_are_all_taken(encoders):
    model, random = opened(encoders, "gemma4"), np.random.default_rng(1)
    images = [Image.fromarray(random.integers(256, size=(20, 20, 3), dtype=np.uint8)) for _ in range(24)]
    with Scheduled(model, pages=400) as running:
        sequences = [sequence_of(model, question(image, image)) for image in images]
        assert list(map(len, running.run(sequences, [[65] * 40] * len(images)))) == [40] * len(images)
    tiles = [chunk for step in running.steps for chunk in step.chunks if chunk.token_types]
    assert {len(chunk.tokens) for chunk in tiles} == {64}


@pytest.mark.parametrize("backend_name", NATIVE_BACKENDS)
def test_deepstack_reaches_layers_whose_experts_are_cached_or_on_the_cpu(encoders, backend_name):
    model, golden = opened(encoders, "qwen3vlmoe"), np.load(encoders / "qwen3vlmoe.npz")
    for pattern in "*_exps*", "token_embd*", "v.*":
        where = OffloadingBackend(backend(backend_name), lambda: backend("cpu"), ((pattern, "cpu"),))
        assert error_of(model, golden, where) < tolerance_of(backend_name)
    half = footprint(model.family.program(range(3)), 0).experts // 2
    assert error_of(opened(encoders, "qwen3vlmoe", expert_cache=half), golden, backend_name) < tolerance_of(
        backend_name
    )


def test_quantized_rows_are_reordered_and_padded_as_they_are():
    tensors, order = RandomTensors(), np.array([40, 2, ZEROS, 77, ZEROS], np.int32)
    stored, made = tensors.matrix(64, 80, Q8_0), Tensor("made", Q8_0, (64, len(order)))
    derived = DerivedTensors(tensors, {made: gathered_rows(stored, order)})
    assert np.array_equal(read_floats(derived, made), read_floats(tensors, stored)[order] * (order != ZEROS)[:, None])


def test_placement_counts_the_encoder_on_the_first_stage(encoders):
    seeing, blind = (opened(encoders, "gemma3", **features) for features in ({}, {"mmproj": "none"}))
    more = Demand(seeing.family).total.weights - Demand(blind.family).total.weights
    assert more[0, 1] == more[0, -1] > (encoders / "mmproj-gemma3.gguf").stat().st_size
    assert not more[1:].any()


@pytest.mark.parametrize("name", ["idefics3", "gemma3", "gemma4", "gemma4-unified", "qwen3vl"])
def test_any_proportions_give_the_tiles_of_the_layout(encoders, name):
    projector = opened(encoders, name).family.projector
    for size in (1, 1), (1, 9000), (30000, 2), (33, 32), (1500, 1100):
        laid_out = [part for part in projector.layout(Size(*size)) if isinstance(part, Size)]
        assert [tile.size for tile in projector.tiles(Image.new("RGB", size))] == laid_out
        assert all(map(projector.takes, laid_out)), size


def test_a_model_that_cannot_see_says_why(encoders, tmp_path):
    with pytest.raises(LayerlineError, match="qwen3vl_merger cannot be run with gemma3"):
        opened(encoders, "gemma3", mmproj=str(encoders / "mmproj-qwen3vl.gguf"))
    with pytest.raises(LayerlineError, match="holds no image encoder"):
        opened(encoders, "gemma3", mmproj=str(encoders / "gemma3.gguf"))
    blind = opened(encoders, "gemma3", mmproj="none")
    with pytest.raises(RequestError, match=r"cannot see images \(its mmproj is set to none\), but it can write text"):
        sequence_of(blind, question())
    result = {"role": "tool", "content": question()[0]["content"]}
    assert b"image left out" in bytes(token for token in sequence_of(blind, [result]).tokens if token < 256)


def test_an_unreadable_image_in_a_tools_result_does_not_stop_an_agent(encoders):
    seeing, content = opened(encoders, "gemma3"), [{"type": "image", "data": b"BM" + bytes(60)}]
    tokens = sequence_of(seeing, [{"role": "tool", "content": content}]).tokens
    assert b"image left out" in bytes(token for token in tokens if token < 256)
    with pytest.raises(RequestError, match="convert it"):
        sequence_of(seeing, [{"role": "user", "content": content}])


def test_images_are_decoded_only_for_a_prompt_that_fits_and_in_bounded_memory(encoders, monkeypatch):
    model, cut_off = opened(encoders, "gemma3"), {"type": "image", "data": png(pictures()[0])[:200]}
    with pytest.raises(PromptTooLongError):
        sequence_of(model, [{"role": "user", "content": [cut_off] * 30}])
    with pytest.raises(RequestError, match=r"messages\[0\].content\[0\] is a damaged"):
        sequence_of(model, [{"role": "user", "content": [cut_off]}])
    monkeypatch.setattr(prompt_images, "_TILES", prompt_images._TileCache())
    monkeypatch.setattr(prompt_images, "_MOST_BYTES", 50_000)
    monkeypatch.setattr(prompt_images, "_MOST_IDLE_BYTES", 0)
    waiting = [sequence_of(model, question(Image.new("RGB", (1, 1), at))) for at in range(3)]
    with pytest.raises(OverloadedError):
        sequence_of(model, question())
    waiting.clear()
    assert len(sequence_of(model, question()).tiles) == 2


def test_a_template_that_takes_only_parts_gets_them(encoders, tmp_path):
    (path := tmp_path / "t.jinja").write_text(
        "{% for m in messages %}{{ ':' if m.content[0].type == 'image' else ': ' }}{% for part in m.content %}"
        "{{ part.text if part.type == 'text' else '[<image>]' if part.type == 'image' }}{% endfor %}{% endfor %}"
    )
    (model := opened(encoders, "idefics3", image_tokens=16)).use_template(path)
    image = {"type": "image", "data": png(pictures()[0])}
    tokens = sequence_of(model, [{"role": "user", "content": "a"}, {"role": "user", "content": [image]}]).tokens
    assert tokens == [*b": a:[", 260, *b"<global-img>", *[259] * 16, 260, *b"]"]


OLLAMA_NAMES = {
    "gemma3": {"_embd": "_embedding", "post_ln": "post_layernorm", ".ln": ".layer_norm", "attn_out": "attn_output"}
    | {"ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2", "mm.": "mm.mm_"},
    "gemma4": {},
    "qwen3vl": {"patch_embd": "patch_embed", "position_embd": "pos_embed", "post_ln": "merger.norm", ".ln": ".norm"}
    | {".fc": ".linear_fc", "ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2", "deepstack.2": "deepstack.1"}
    | {"deepstack.": "deepstack_merger.", "mm.0": "v.merger.linear_fc1", "mm.2": "v.merger.linear_fc2"},
}


@pytest.mark.parametrize("name", OLLAMA_NAMES)
def test_the_encoder_may_be_inside_the_file_as_ollama_writes_it(encoders, name, tmp_path):
    file = opened(encoders, name).file
    arrays = {key: read_floats(file, one).reshape(one.shape[::-1]) for key, one in file.header.tensors.items()}
    if name == "qwen3vl":
        frames = np.stack([arrays["v.patch_embd.weight"], arrays.pop("v.patch_embd.weight.1")], axis=2)
        arrays["v.patch_embd.weight"] = frames.reshape(-1, 2, 4, 4)
        for key in [key for key in arrays if re.match(r"v\..*attn_qkv", key)]:
            arrays |= {
                key.replace("qkv", part): one for part, one in zip("qkv", np.split(arrays.pop(key), 3), strict=True)
            }
    for old, new in OLLAMA_NAMES[name].items():
        arrays = {key.replace(old, new) if key.startswith(("v.", "mm.")) else key: one for key, one in arrays.items()}
    keys = {f"{name}.vision.deepstack_visual_indexes": np.array([0, 2], np.int32)} | {
        key.replace("clip.", f"{name}."): value
        for key, value in file.header.metadata.items()
        if key.startswith("clip.vision.") and isinstance(value, int | float)
    }
    path = rewritten(
        encoders / f"{name}.gguf", tmp_path / "blob", lambda old, own: (old.update(keys), own.update(arrays))
    )
    model = LoadedModel(path, Features(image_tokens=GEMMA4_ROWS * (name == "gemma4")))
    assert error_of(model, np.load(encoders / f"{name}.npz")) < tolerance_of("reference")
