"""llama.cpp's tools, as oracles."""

import json
import shutil
import subprocess
import tempfile

import numpy as np
import pytest


def has(tool):
    return bool(shutil.which(tool))


def needs(tool):
    return pytest.mark.skipif(not has(tool), reason=f"llama.cpp's {tool} is not on PATH")


def run(*command):
    result = subprocess.run([*map(str, command)], capture_output=True, errors="replace", stdin=subprocess.DEVNULL)
    assert result.returncode == 0, result.stderr[-2000:]
    return result


def tokenize(model, text, special=False):
    with tempfile.NamedTemporaryFile() as file:
        file.write(text.encode())
        file.flush()
        options = "--ids", "--no-bos", "--no-escape", *([] if special else ["--no-parse-special"])
        return json.loads(run("llama-tokenize", "-m", model, "-f", file.name, *options).stdout)


def last_logits(model, text, *flags):
    """(the text's tokens, the logits after them)"""
    with tempfile.TemporaryDirectory() as folder:
        options = "--save-logits", "--logits-output-dir", folder, "-t", 1, "-c", 256, "-fa", "off"
        run("llama-debug", "-m", model, "-p", text, *options, *flags)
        stem = f"{folder}/llamacpp-{model.stem}"
        return np.fromfile(f"{stem}-tokens.bin", np.int32).tolist(), np.fromfile(f"{stem}.bin", np.float32)
