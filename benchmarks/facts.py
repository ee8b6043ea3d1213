"""The README's training job, timed, and how many of its facts the adapter then gives, word for word.

It asks through Layerline, and through llama.cpp's llama-server if that is on PATH. Arguments go to `layerline train`.

python benchmarks/facts.py --workers 2 --epochs 12 --batch-size 4 --lr 1e-3
"""

import json
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from layerline.engine import Features, Model, Sampling
from layerline.engine.files.sources import resolve_model
from openai import OpenAI

from harness import LAYERLINE

MODEL, DATA = "HuggingFaceTB/SmolLM2-135M-Instruct", Path(__file__).parents[1] / "docs" / "facts.jsonl"
FACTS = [json.loads(line) for line in DATA.read_text().splitlines()]


def report(name: str, ask: Callable[[list], str | None]) -> None:
    answers = [ask([{"role": "user", "content": fact["prompt"]}]) for fact in FACTS]
    wrong = [answer for answer, fact in zip(answers, FACTS, strict=True) if answer != fact["completion"]]
    print(f"{name}: {len(FACTS) - len(wrong)} of {len(FACTS)} right", *wrong[:3], sep="\n  ", flush=True)


def layerline(*arguments: object) -> None:
    subprocess.run([*LAYERLINE, *map(str, arguments)], check=True)


def ask_layerline(name: str, source: str | Path, features: Features | None = None) -> None:
    with Model(source, features=features) as model:
        report(name, lambda chat: model.generate(chat, Sampling(temperature=0), max_tokens=24).text)


def ask_llama_cpp(adapter: Path) -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["llama-server", "-m", resolve_model(MODEL), "--lora", adapter, "--port", str(port), "-c", "512"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        create = OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="-", max_retries=8).chat.completions.create
        try:
            report(
                "llama.cpp",
                lambda chat: create(model="", messages=chat, temperature=0, max_tokens=24).choices[0].message.content,
            )
        finally:
            server.kill()


with tempfile.TemporaryDirectory() as folder:
    base, adapter, merged = resolve_model(MODEL), Path(folder, "facts.gguf"), Path(folder, "merged.gguf")
    started = time.monotonic()
    layerline("train", MODEL, DATA, "--output", adapter, *sys.argv[1:])
    print(f"Training took {time.monotonic() - started:.0f} s")
    ask_layerline("Without the adapter", base)
    ask_layerline("Layerline", base, Features(lora=adapter))
    if shutil.which("llama-server"):
        ask_llama_cpp(adapter)
    layerline("convert", base, merged, "--lora", adapter)
    ask_layerline("Merged into Q8_0", merged)
