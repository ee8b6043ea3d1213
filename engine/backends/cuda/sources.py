"""What the compiler is given for a kernel file."""

from pathlib import Path
from typing import Any

_KERNELS = Path(__file__).parent / "kernels"
_HEADERS = ("common.cuh", "formats.cuh")


def source_of(file: str) -> str:
    # Joined here, not #included, because CuPy's cache would not notice a change in an included file.
    return "".join(f'#line 1 "{name}"\n{(_KERNELS / name).read_text()}' for name in (*_HEADERS, file))


def options_for(defines: dict[str, Any]) -> tuple[str, ...]:
    return ("--std=c++17", *(f"-D{name}={value}" for name, value in defines.items()))
