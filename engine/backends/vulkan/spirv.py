"""The shipped SPIR-V modules. Running this file, as `make shaders` does, compiles them again with glslc."""

import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).parent / "shaders"
MODULES = Path(__file__).parent / "modules"
_SEAL = MODULES / "digest.txt"

# A module may not name a capability that the device lacks, so these cannot be specialization constants.
_VARIANTS = {
    "norm": ("subgroups",),
    "rope": ("subgroups",),
    "attend": ("subgroups",),
    "matvec": ("integer_dot",),
}


def module_name(shader: str, **wanted: bool) -> str:
    """The shader's variant for one of the wanted features, or else its plain form."""
    return next((f"{shader}.{variant}" for variant in _VARIANTS.get(shader, ()) if wanted.get(variant)), shader)


def read_module(name: str) -> bytes:
    return (MODULES / f"{name}.spv").read_bytes()


def is_stale() -> bool:
    return not _SEAL.exists() or _SEAL.read_text().strip() != _digest()


def _recipes() -> dict[str, list[str]]:
    """glslc's arguments for each module."""
    recipes = {}
    for source in sorted(SOURCES.glob("*.comp")):
        for variant in ("", *_VARIANTS.get(source.stem, ())):
            needs_1_3 = variant == "integer_dot" or source.stem.endswith("_cooperative")
            target = f"--target-env=vulkan1.{3 if needs_1_3 else 2}"
            name = f"{source.stem}.{variant}".rstrip(".")
            recipes[name] = [target, "-O", "-Werror", *[f"-D{variant.upper()}"] * bool(variant), source.name]
    return recipes


def _digest() -> str:
    """Of all that goes into the modules, and of what came out."""
    digest = hashlib.sha256(repr(_recipes()).encode())
    for source in sorted([*SOURCES.glob("*.comp"), *SOURCES.glob("*.glsl")]):
        digest.update(source.read_text().encode())  # as text, whatever line ends the checkout has
    for module in sorted(MODULES.glob("*.spv")):
        digest.update(module.read_bytes())
    return f"v1 {digest.hexdigest()}"


def _compile() -> None:
    if not shutil.which("glslc"):
        sys.exit("glslc is missing: install shaderc 2024 or later, from conda-forge or the Vulkan SDK")
    recipes = _recipes()
    for module in MODULES.glob("*.spv"):
        if module.stem not in recipes:
            module.unlink()
    for name, arguments in recipes.items():
        if subprocess.run(["glslc", *arguments, "-o", MODULES / f"{name}.spv"], cwd=SOURCES).returncode:
            sys.exit(f"{name} does not compile")
    _SEAL.write_text(_digest() + "\n")


if __name__ == "__main__":
    _compile()
