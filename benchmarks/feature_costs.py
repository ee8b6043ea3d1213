"""What each feature costs one stream, by `layerline bench`. Prints a table of prefill / decode rates."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np
from layerline.engine.loaded_model import LoadedModel

from harness import LAYERLINE

RANK = 16


def write_adapter(model: LoadedModel, path: Path) -> None:
    """Random, on every matrix of every layer."""
    writer, random = gguf.GGUFWriter(path, model.family.architecture), np.random.default_rng(0)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", RANK)
    for name, tensor in model.file.header.tensors.items():
        if name.startswith("blk.") and len(tensor.shape) == 2:
            for part, shape in ("a", (RANK, tensor.columns)), ("b", (tensor.rows, RANK)):
                writer.add_tensor(f"{name}.lora_{part}", random.normal(0, 0.01, shape).astype(np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a dense model, or synthetic:qwen3-8b:Q8_0 and the like")
    parser.add_argument("--backend", default="cpu", help="a list, as for `layerline bench`")
    parser.add_argument("--depth", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--only", nargs="+", help="words in the rows to measure")
    options = parser.parse_args()
    common = [f"--{name}={getattr(options, name)}" for name in ("backend", "depth", "rounds")]
    with tempfile.TemporaryDirectory() as folder:
        write_adapter(LoadedModel.open(options.model), adapter := Path(folder, "adapter.gguf"))
        for label, flags in {
            "None": [],
            "`q8_0` cache": ["--kv-quant=q8_0"],
            "`turbo:4` cache": ["--kv-quant=turbo:4"],
            "Sinks": [f"--attention=sinks:64,{options.depth}"],
            "An adapter": [f"--lora={adapter}"],
        }.items():
            if options.only and not any(word in label for word in options.only):
                continue
            command = [*LAYERLINE, "bench", options.model, "--json", "--tokens=64", *common, *flags]
            results = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["results"]
            cells = ("{prefill_tokens_per_s:,.0f} / {decode_tokens_per_s:.1f}".format(**one) for one in results)
            print(f"| {label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
