"""Run with an environment's Python: checks the Layerline installed there. The arguments are `layerline run`'s."""

import json
import re
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]


def check_files() -> int:
    """Every tracked file of the source folders is installed, and besides them only the compiled kernels."""
    folders = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["tool"]["scikit-build"]["wheel"]["packages"]
    listing = subprocess.check_output(["git", "ls-files", "-z", *folders.values()], cwd=CHECKOUT, text=True)
    tracked = {f"layerline/{name}" for name in listing.split("\0") if name}
    files = metadata.files("layerline") or []
    installed = {file.as_posix() for file in files if file.parts[0] == "layerline" and file.suffix != ".pyc"}
    kernels = {name for name in installed if re.search(r"/_kernels_\w+\.(so|pyd)$", name)}
    assert not tracked - installed, f"not installed: {sorted(tracked - installed)}"
    assert not installed - tracked - kernels, f"installed, but not tracked: {sorted(installed - tracked - kernels)}"
    homes = [name.split("/")[-2] for name in kernels]
    assert homes.count("cpu") > 1 and "convert" in homes, f"only these kernels were built: {kernels}"
    return len(installed)


def check_answer(arguments: list[str]) -> str:
    from layerline import engine

    assert Path(engine.__file__).is_relative_to(sys.prefix), f"{engine.__file__} is not this environment's"
    command = [Path(sys.executable).with_name("layerline"), "run", *arguments, "--workers=2", "--temperature=0"]
    question = b"What is the capital of France?"
    answer = json.loads(subprocess.check_output([*command, "--max-tokens=8", "--json"], input=question))
    assert len({stage["worker"] for stage in answer["stages"]}) == 2, answer
    assert "Paris" in answer["text"], answer
    return f"{answer['text']!r} on {', '.join(stage['backend'] for stage in answer['stages'])}"


print(f"Python {sys.version.split()[0]}: {check_files()} files; {check_answer(sys.argv[1:])}")
