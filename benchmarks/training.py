"""LoRA training's speed and peak memory, beside transformers with PEFT.

Both train all of a layer's matrices at one rank, on sequences of one length, and compute each layer again in the
backward pass. PEFT runs in another Python, which needs torch, transformers and peft, and gets its best micro-batch.

python benchmarks/training.py HuggingFaceTB/SmolLM2-135M-Instruct --peer-python PYTHON --seq-len 256
python benchmarks/training.py synthetic:qwen3-8b:Q4_K_M --backend cuda --peer-python PYTHON --seq-len 1024
python benchmarks/training.py HuggingFaceTB/SmolLM2-135M-Instruct --threads 1 --workers 1,2
"""

import argparse
import json
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from layerline.engine.backends.host import default_threads
from layerline.engine.loaded_model import LoadedModel
from layerline.engine.units import format_size

from harness import LAYERLINE

HERE = Path(__file__).parent


def gpu_bytes() -> int:
    query = "nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"
    return int(subprocess.check_output(query, text=True).split()[0]) << 20


def resident_bytes(process: psutil.Process) -> int:
    total = 0
    with suppress(psutil.Error):
        for one in (process, *process.children(recursive=True)):
            total += one.memory_info().rss
    return total


def measured(command: list[object], on_gpu: bool) -> tuple[dict, int]:
    """What it prints, and its peak memory: the GPU's as the driver counts it, or that of all its processes."""
    with tempfile.TemporaryFile() as output:
        process, before, peak = psutil.Popen(list(map(str, command)), stdout=output), on_gpu and gpu_bytes(), 0
        while process.poll() is None:
            peak = max(peak, gpu_bytes() - before if on_gpu else resident_bytes(process))
            time.sleep(0.25)
        output.seek(0)
        return json.loads(output.read()), peak


def text_of(model: LoadedModel, tokens: int) -> bytes:
    prose = (HERE.parent / "README.md").read_text().encode("ascii", "ignore").decode()
    some = model.tokenizer.encode(prose)
    return b"".join(map(model.tokenizer.vocabulary.bytes_of, (some * (tokens // len(some) + 1))[:tokens]))


def peer_config(model: LoadedModel) -> dict[str, object]:
    """The same shapes, for random weights."""
    family = model.family
    return {
        "model_type": family.architecture,
        "vocab_size": family.vocabulary,
        "hidden_size": family.width,
        "intermediate_size": family.count("feed_forward_length"),
        "num_hidden_layers": family.layers,
        "num_attention_heads": family.layer_heads[0],
        "num_key_value_heads": family.layer_kv_heads[0],
        "head_dim": family.head_size,
        "tie_word_embeddings": family.output_projection().weight == family.embedding,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--workers", default="1", help="counts to try, with commas")
    parser.add_argument("--peer-python")
    parser.add_argument("--peer-batches", default="1,2,4,8", help="micro-batch sizes to try, with commas")
    for name, default in ("threads", default_threads()), ("seq-len", 256), ("batch-size", 8), ("steps", 4), ("rank", 8):
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    model, on_gpu = LoadedModel.open(given.model), given.backend.startswith("cuda")
    shared = [
        f"--{name.replace('_', '-')}={getattr(given, name)}" for name in ("threads", "seq_len", "batch_size", "rank")
    ]

    def report(name: str, command: list[object]) -> None:
        result, peak = measured(command, on_gpu)
        print(f"| {name} | {result['tokens_per_s']:,.0f} | {format_size(peak)} |", flush=True)

    print("| | Tokens/s | Peak memory |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "data.txt")
        data.write_bytes(text_of(model, given.steps * given.batch_size * given.seq_len - 8))
        for workers in filter(None, given.workers.split(",")):
            command = [*LAYERLINE, "train", model.file.path, data, *shared, "--epochs=1"]
            flags = f"--output={folder}/{workers}.gguf", f"--workers={workers}", f"--backend={given.backend}", "--json"
            report(f"Layerline, --workers {workers}", [*command, *flags])
    for size in given.peer_batches.split(",") if given.peer_python else ():
        command = [given.peer_python, HERE / "training_peer.py", json.dumps(peer_config(model)), *shared]
        flags = f"--steps={given.steps}", f"--micro-batch={size}", f"--device={'cuda' if on_gpu else 'cpu'}"
        report(f"PEFT, micro-batches of {size}", [*command, *flags])


if __name__ == "__main__":
    main()
