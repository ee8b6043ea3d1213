"""Tries the Vulkan backend's settings one after another on a few of a model's layers, and keeps each that helps."""

import argparse
import time
from contextlib import closing
from dataclasses import replace
from statistics import median

import numpy as np
from layerline.engine.backends.detect import Choice, open_backend
from layerline.engine.backends.vulkan.backend import VulkanBackend, open_vulkan
from layerline.engine.backends.vulkan.loader import BACKEND_NAME
from layerline.engine.backends.vulkan.tuning import VARIABLE
from layerline.engine.errors import BackendError
from layerline.engine.files.sources import resolve_model
from layerline.engine.graph.batch import Batch, Chunk, Limits
from layerline.engine.graph.program import Program
from layerline.engine.kv_cache.pages import pages_for
from layerline.engine.loaded_model import LoadedModel

CANDIDATES = {
    "decode": {
        "integer_dot": (False,),
        "vector_threads": (128, 256, 512),
        "vector_in_flight": (1, 2, 4, 8),
        "attention_threads": (64, 128),
        "attention_in_flight": (4, 8, 16, 32),
        "attention_splits": (8, 16, 32, 64),
    },
    "prefill": {
        "block_threads": (128, 256),
        "block_tokens": (64, 128, 256),
        "block_rows": (64, 128, 256),
        "block_depth": (1, 2),
        "attention_subgroups": (2, 4, 8),
    },
}
LEAST_GAIN = 1.02


def step_seconds(backend: VulkanBackend, model: LoadedModel, options: argparse.Namespace, rows: int) -> float:
    family, context = model.family, options.position + rows
    layers = tuple(op for index in range(options.layers) for op in family.layer(index))
    limits = Limits(pages_for(context), context, rows, states=1)
    batch = Batch.of([Chunk(0, [0] * rows, options.position, range(limits.pages), 0, state=0)])
    hidden = np.random.default_rng(0).standard_normal((rows, family.width), np.float32)
    times: list[float] = []
    with closing(backend.compile(Program(layers, family.hidden, family.hidden), model.file, limits)) as executable:
        executable.run(batch, hidden)
        while sum(times) < 0.3 or len(times) < 3:
            started = time.perf_counter()
            executable.run(batch, hidden)
            times.append(time.perf_counter() - started)
    return median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model, or synthetic:qwen3-8b:Q8_0 and the like")
    parser.add_argument("--layers", type=int, default=8, help="enough not to fit in the GPU's cache")
    parser.add_argument("--prompt", type=int, default=512, help="the rows of a prefill step")
    parser.add_argument("--position", type=int, default=256, help="the tokens that are cached already")
    parser.add_argument("--only", choices=CANDIDATES)
    options = parser.parse_args()
    model, best = LoadedModel(resolve_model(options.model)), open_backend(Choice(pin=BACKEND_NAME))[0]
    assert isinstance(best, VulkanBackend)
    print(best.device.name, best.gpu.tuning, sep="\n")
    kept = {}
    for phase in [options.only] if options.only else CANDIDATES:
        rows = options.prompt if phase == "prefill" else 1
        fastest = step_seconds(best, model, options, rows)
        print(f"{phase}: {1e6 * fastest / options.layers:.1f} us a layer")
        for name, values in CANDIDATES[phase].items():
            for value in sorted(set(values) - {getattr(best.gpu.tuning, name)}):
                try:
                    tried = open_vulkan(best.device, replace(best.gpu.tuning, **{name: value}))
                    seconds = step_seconds(tried, model, options, rows)
                except BackendError as error:
                    print(f"  {name}={value:d}: {error}")
                    continue
                print(f"  {name}={value:d}: {1e6 * seconds / options.layers:.1f}", flush=True)
                if seconds * LEAST_GAIN < fastest:
                    best, fastest, kept[name] = tried, seconds, value
    print(f"{VARIABLE}=" + ",".join(f"{name}={value:d}" for name, value in kept.items()))


if __name__ == "__main__":
    main()
