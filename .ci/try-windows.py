"""Checks `layerline run` on Windows: `.ci/windows-python .ci/try-windows.py` runs it under Wine."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from layerline.cli.local_cluster import local_cluster
from layerline.coordinator.config.schema import Policy
from layerline.engine import Model, Sampling
from layerline.engine.files.synthetic.model import Shapes, write_synthetic
from layerline.engine.graph.formats import Q8_0
from layerline.engine.loaded_model import LoadedModel

TINY = Shapes(
    "qwen3", layers=4, width=96, heads=4, kv_heads=2, head_size=32, ffn_width=160, vocabulary=1100, context=512
)
GRAMMAR = "root ::= [a-z ]{40}"  # the last worker loads llguidance's DLL long after it has started


def check_answer(model: Path) -> str:
    with Model(model, backend="cpu") as alone:
        expected = alone.generate("Hello", Sampling(temperature=0), grammar=GRAMMAR)
    command = [sys.executable, "-m", "layerline.cli", "run", model, "--workers=2", "--backend=cpu", "--temperature=0"]
    answer = json.loads(
        subprocess.check_output([*command, f"--grammar={GRAMMAR}", "--json"], input=b"Hello", timeout=180)
    )
    assert len({stage["worker"] for stage in answer["stages"]}) == 2, answer
    assert answer["tokens"] == expected.tokens, (answer, expected)
    return f"{len(answer['tokens'])} tokens, as in one process, from {answer['stages']}"


def check_ctrl_c(model: Path) -> str:
    """In a console of its own, since the event reaches every process there."""
    command = [sys.executable, __file__, model]
    return subprocess.check_output(command, input="", text=True, creationflags=subprocess.CREATE_NO_WINDOW, timeout=180)


def answer_after_ctrl_c(model: Path) -> str:
    heard = []
    signal.signal(signal.SIGINT, lambda *_: heard.append(True))
    policy = Policy.model_validate({"models": [{"source": str(model)}]})
    with local_cluster(policy, LoadedModel(model), {"a": "cpu", "b": "cpu"}, {"threads": 1}) as client:
        os.kill(0, signal.CTRL_C_EVENT)
        time.sleep(3)  # for a worker that heard it to end
        assert heard
        return f"after Ctrl-C, {len(client.generate('Hello', max_tokens=8).stages)} stages answer"


assert sys.platform == "win32"
if sys.argv[1:]:
    print(answer_after_ctrl_c(Path(sys.argv[1])))
else:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        write_synthetic(path := Path(folder, "tiny.gguf"), TINY, Q8_0)
        print(check_answer(path), check_ctrl_c(path), sep="\n")
