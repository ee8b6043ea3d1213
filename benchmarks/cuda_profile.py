"""Where a CUDA step's time goes: each kind of launch, by how much shorter the step is without it."""

import argparse
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
from layerline.engine.backends.cuda.backend import CudaExecutable
from layerline.engine.backends.cuda.launch import Launch
from layerline.engine.backends.detect import Choice, open_backend
from layerline.engine.features import Features
from layerline.engine.files.sources import read_header
from layerline.engine.files.synthetic.random_blocks import random_blocks
from layerline.engine.graph.batch import Batch, Chunk, Limits
from layerline.engine.graph.formats import F32, WeightFormat
from layerline.engine.graph.tensors import Tensor
from layerline.engine.kv_cache.pages import pages_for
from layerline.engine.loaded_model import family_of_header
from layerline.engine.sampling.on_device import DRAWN, draws_of
from layerline.engine.sampling.params import Sampling
from layerline.engine.sampling.sampler import Sampler

PIECE_ROWS, SHIFTS = 1021, 127  # so that few logits are equal, which would slow sampling down


class RandomWeights:
    """Repeats a few rows, which is quicker than writing a file."""

    def read_rows(self, tensor: Tensor, rows: range | None = None) -> Iterator[tuple[int, np.ndarray]]:
        for first in range(0, tensor.rows, PIECE_ROWS):
            count, blocks = min(PIECE_ROWS, tensor.rows - first), _blocks(tensor.format, tensor.columns)
            if len(tensor.shape) == 1 and tensor.format == F32:
                blocks = np.ones((1, tensor.columns), np.float32).view(np.uint8)
            stored = blocks[first // PIECE_ROWS % SHIFTS :].reshape(-1)[: count * tensor.row_bytes]
            yield first, stored.reshape(count, -1)


@cache
def _blocks(fmt: WeightFormat, columns: int) -> np.ndarray:
    count = SHIFTS + PIECE_ROWS * columns // max(32, fmt.block_values)
    return random_blocks(fmt, count, columns**-0.5, np.random.default_rng(columns)).view(np.uint8).reshape(count, -1)


def batch_of(streams: int, rows: int, depth: int) -> Batch:
    pages, random = pages_for(depth + rows + 512), np.random.default_rng(depth)
    tokens = random.integers(PIECE_ROWS, size=(streams, rows)).tolist()
    return Batch.of([Chunk(at, tokens[at], depth, range(at * pages, (at + 1) * pages)) for at in range(streams)])


def seconds_of(executable: CudaExecutable, work: Sequence[Any], overlap: bool) -> float:
    """The least of three rounds of about 30 ms."""
    with executable.on_device():
        graph, stream, repeats, best = executable._capture(list(work), overlap), executable._stream, 1, np.inf
        for _ in range(4):
            started = time.perf_counter()
            for _ in range(repeats):
                graph.launch(stream)
            stream.synchronize()
            best = min(best, (time.perf_counter() - started) / repeats)
            repeats = max(1, min(30, int(0.03 / best)))
    return best


def step_of(executable: CudaExecutable, batch: Batch) -> tuple[list[Any], bool]:
    """Runs it once. Gives its launches, and whether they overlap."""
    is_decode = batch.rows == len(batch.counts)
    task = executable.task_for(batch, None, 0, DRAWN if is_decode else executable.program.result)
    executable.recordings.clear()
    with executable.on_device():
        work = executable._lowering.work(task)
    if is_decode:
        executable.start_drawing(batch, None, draws_of([Sampler(Sampling(), [0])] * batch.rows))
        executable.drawn()
    else:
        executable.run(batch, None)
    return work, executable.overlaps(task)


def kind_of(item: Any) -> tuple[object, ...]:
    if not isinstance(item, Launch):
        return "cuBLAS", (item.rows, item.columns)
    _, file, name, defines = item.kernel
    return f"{file}: {name} {dict(defines).get('FORMAT', '')}", item.grid, item.shared_bytes, defines


def profile(executable: CudaExecutable, batch: Batch) -> None:
    work, overlap = step_of(executable, batch)
    kinds = list(map(kind_of, work))
    whole = seconds_of(executable, work, overlap)
    print(f"{len(work)} launches in {1000 * whole:.3f} ms")
    print("| Kernel | Grid | Launches | us each | Share |\n|---|---|---|---|---|")
    for kind, count in Counter(kinds).items():
        with executable.on_device():  # drawing has moved the rows on
            executable._lowering.upload_step(batch, executable.is_prompt(batch), executable._stream)
        saved = whole - seconds_of(
            executable, [item for item, own in zip(work, kinds, strict=True) if own != kind], overlap
        )
        print(f"| {kind[0]} | {kind[1]} | {count} | {1e6 * saved / count:.1f} | {saved / whole:.0%} |", flush=True)


def load(model: str, limits: Limits, kv_quant: str) -> CudaExecutable:
    family = family_of_header(read_header(model), Features(kv_quant=kv_quant), None)
    return open_backend(Choice(pin="cuda"))[0].compile(family.program(range(family.layers)), RandomWeights(), limits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="synthetic:qwen3-8b:Q4_K_M and the like; only its header is read")
    parser.add_argument("--streams", type=int, default=1)
    parser.add_argument("--rows", type=int, default=1, help="of each stream")
    parser.add_argument("--depth", type=int, default=64)
    parser.add_argument("--kv-quant", default="f16")
    options = parser.parse_args()
    batch = batch_of(options.streams, options.rows, options.depth)
    pages = batch.block_table.shape[1]
    limits = Limits(options.streams * pages, 32 * pages, batch.rows, max(64, options.streams))
    profile(load(options.model, limits, options.kv_quant), batch)


if __name__ == "__main__":
    main()
