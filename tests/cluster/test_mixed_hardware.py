"""One pipeline over Vulkan, the CPU and, where there is one, CUDA."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from layerline.engine import Features, Model, Sampling
from layerline.engine.backends.names import backend_kind
from layerline.engine.files.synthetic.model import write_synthetic
from layerline.engine.graph.formats import F16, Q8_0

from conftest import TINY, TINY_EXPERTS, TINY_HYBRID
from support import faulty
from support.numbers import USABLE, VULKAN_NAME, needs_vulkan
from support.processes import layerline, pinned

pytestmark = needs_vulkan

PROMPT = np.random.default_rng(1).integers(TINY.vocabulary, size=90).tolist()
GREEDY = Sampling(temperature=0, logprobs=10)
# Each GPU stage has a layer of every kind, since every fourth layer of a hybrid is attention.
LAYERS = {VULKAN_NAME: "0-3", "cpu": "4-5", "cuda": "6-9"}


def serve(processes, folder, shapes, fmt, **settings):
    has_cuda = "cuda" in map(backend_kind, USABLE)
    layers = {name: layers for name, layers in LAYERS.items() if has_cuda or name != "cuda"}
    write_synthetic(path := folder / "model.gguf", replace(shapes, layers=10 if has_cuda else 6), fmt)
    processes.coordinator(path, stages=pinned(**layers), **settings)
    for name in layers:
        processes.worker(name, backend=name)
    assert [backend_kind(stage["backend"]) for stage in processes.ready(len(layers))["stages"]] == list(layers)
    return path


# A random DeltaNet model amplifies the rounding of activations that quantized weights bring, which would hide a fault.
@pytest.mark.parametrize(
    ("shapes", "fmt"), [(TINY, Q8_0), (TINY_HYBRID, F16), (TINY_EXPERTS, Q8_0)], ids=["dense", "DeltaNet", "experts"]
)
def test_a_pipeline_of_vulkan_and_other_backends_agrees_with_the_reference(processes, tmp_path, shapes, fmt):
    path = serve(processes, tmp_path, shapes, fmt, context=256)
    answer = processes.client.generate(PROMPT, GREEDY, max_tokens=24, ignore_end=True)
    with Model(path, backend="reference", context=256) as reference:
        logits = reference.logits(PROMPT + answer.tokens[:-1])[-24:]
    expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    errors = [
        np.mean([(logprob - row[token]) ** 2 for token, logprob in scores.top]) / row.var()
        for scores, row in zip(answer.logprobs, expected, strict=True)
    ]
    # Where rounding tips the choice of an expert, that one token is further off.
    assert np.median(errors) < 3e-3
    assert max(errors) < (0.1 if shapes.experts else 0.01)


@pytest.mark.parametrize(
    ("shapes", "features", "settings"),
    [
        (TINY, {"kv_quant": "q8_0", "attention": "sinks:4,60"}, {"draft": "ngram"}),
        (
            replace(TINY_EXPERTS, experts=(3, 3)),  # all are used, so that no near-tie changes the result
            {"kv_quant": "q8_0"},
            {"expert_cache": "130KiB", "kv_offload": "1MiB", "context": 192, "cache_tokens": 192},
        ),
    ],
    ids=["sinks and drafts", "experts and pages beyond the device"],
)
def test_features_work_together_in_a_batch_on_mixed_hardware(processes, tmp_path, shapes, features, settings):
    path = serve(processes, tmp_path, shapes, F16, **features, **settings)

    def answer(prompt):
        return processes.client.generate(prompt, Sampling(temperature=0), max_tokens=40, ignore_end=True)

    prompts = [PROMPT[:20] * 3, PROMPT[20:80], PROMPT[::-1]]
    with ThreadPoolExecutor(3) as pool, Model(path, backend="reference", features=Features(**features)) as reference:
        answers = list(pool.map(answer, prompts))
        answers += [answer(prompt) for prompt in prompts]
        for one in answers:
            logits = reference.logits(one.prompt_tokens + one.tokens[:-1])[-40:]
            assert (logits.max(axis=1) - logits[range(40), one.tokens]).max() < 0.1  # the best token, or as good
    if "draft" in settings:
        assert processes.model()["guessed_tokens"] > 0
    else:
        assert [one.cached_tokens for one in answers[3:]] == [len(prompt) - 1 for prompt in prompts]


def test_vulkan_and_cuda_stages_keep_their_experts_in_ram_and_say_so(processes, tmp_path):
    rules = [{"match": {"name": name}, "overrides": {"*_exps*": "cpu"}} for name in (VULKAN_NAME, "cuda")]
    shapes = replace(TINY_EXPERTS, experts=(3, 3))  # all are used, so that no near-tie changes the result
    path = serve(processes, tmp_path, shapes, F16, context=256, fleet={"workers": rules})
    for stage in processes.model()["stages"]:
        first, last = stage["layers"]
        assert stage["ram_layers"] == ([] if stage["worker"] == "cpu" else list(range(first, last + 1)))
    shown = layerline("status", "--coordinator", processes.address).stdout
    assert f"{VULKAN_NAME} keeps the experts of 4 layers in RAM" in shown
    answer = processes.client.generate(PROMPT, GREEDY, max_tokens=20, ignore_end=True)
    with Model(path, backend="reference", context=256) as reference:
        logits = reference.logits(PROMPT + answer.tokens[:-1])[-20:]
    assert (logits.max(axis=1) - logits[range(20), answer.tokens]).max() < 0.1  # the best token, or as good


def test_what_a_vulkan_gpu_declines_runs_on_its_cpu_and_shows_in_the_status(processes, tmp_path):
    path = serve(processes, tmp_path, replace(TINY, heads=2, kv_heads=1, head_size=320), F16, attention="sinks:4,200")
    notes = {backend_kind(stage["backend"]): stage["on_cpu"] for stage in processes.model()["stages"]}
    assert "4 RopeAndCache and 4 Attention ops" in notes.pop(VULKAN_NAME)
    assert not any(notes.values())
    assert f"{VULKAN_NAME} runs on its CPU" in layerline("status", "--coordinator", processes.address).stdout
    answer = processes.client.generate(PROMPT, GREEDY, max_tokens=8, ignore_end=True)
    with Model(path, backend="reference", context=256) as reference:
        logits = reference.logits(PROMPT + answer.tokens[:-1])[-8:]
    assert (logits.max(axis=1) - logits[range(8), answer.tokens]).max() < 0.05  # the best token, or as good


def test_a_lost_vulkan_device_is_reported_and_opened_again(processes, tmp_path, tiny_model):
    (fault := tmp_path / "fault").write_text("vulkan")
    processes.worker("gpu", backend=VULKAN_NAME, program=faulty.program(fault))
    processes.worker("host")
    processes.coordinator(tiny_model, stages=pinned(gpu="0-2", host="3-5"), context=256, recovery_wait=120)
    processes.ready(2)

    fault.write_text("vulkan lost")
    assert len(processes.client.generate(PROMPT, GREEDY, max_tokens=4, ignore_end=True).tokens) == 4
    assert "worker gpu: the Vulkan device was lost" in processes.log("coordinator")
    assert "Traceback" not in processes.log("gpu")
