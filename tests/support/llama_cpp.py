"""llama.cpp's tools, as oracles."""

import shutil
import subprocess

import pytest


def needs(tool):
    return pytest.mark.skipif(not shutil.which(tool), reason=f"llama.cpp's {tool} is not on PATH")


def run(*command):
    result = subprocess.run([*map(str, command)], capture_output=True, errors="replace", stdin=subprocess.DEVNULL)
    assert result.returncode == 0, result.stderr[-2000:]
    return result
