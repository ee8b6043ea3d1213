"""What the shell sees: help, the version and completion."""

import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from support.processes import LAYERLINE, assert_one_line_error, layerline

SLOW_IMPORTS = {"asyncio", "cryptography", "fastapi", "gguf", "grpc", "numpy", "pydantic", "ray", "rich", "zeroconf"}


def test_help_imports_nothing_slow():
    result = subprocess.run(
        [LAYERLINE[0], "-X", "importtime", *LAYERLINE[1:], "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert imported & SLOW_IMPORTS == set()
    assert "doctor" in result.stdout


@pytest.mark.parametrize("host", ["a..b", "a" * 64])
def test_a_name_that_cannot_be_looked_up_is_refused(host):
    assert_one_line_error(layerline("status", "--coordinator", host), "is not an address")


def test_the_version():
    assert layerline("--version").stdout == f"layerline {version('layerline')}\n"


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize(
    ("typed", "offered"),
    [("do", ["doctor"]), ("worker --token-", ["--token-file"]), ("worker --backend cu", ["cuda", "cuda13", "cuda12"])],
)
def test_bash_completes(typed, offered):
    script = """
        eval "$(layerline --show-completion)"
        COMP_WORDS=(layerline $0) && COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
        _layerline_completion layerline && echo "${COMPREPLY[@]}"
    """
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    assert subprocess.check_output(["bash", "-c", script, typed], env=environment, text=True).split() == offered
