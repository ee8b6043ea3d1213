"""What the compiler is given for a kernel file."""

from pathlib import Path
from typing import Any

from ...graph.formats import FORMATS
from ...graph.ops import Attention, RopeAndCache
from ...kv_cache.quantization import SKETCH
from ..grids import grid_of

_KERNELS = Path(__file__).parent / "kernels"
_HEADERS = ("common.cuh", "formats.cuh")
_OWN_HEADERS = {"attention.cu": ("coded_cache.cuh",)}
OWN_TARGETS = {"hopper_matmul.cu": "90a"}  # files that are for one kind of card
CUPY_OPTIONS = "-ftz=true", "--device-as-default-execution-space"  # what CuPy adds for the others


def source_of(file: str, defines: dict[str, Any]) -> str:
    # Joined here, not #included, because CuPy's cache would not notice a change in an included file.
    headers, grid = _HEADERS, ""
    if (fmt := FORMATS.get(defines.get("FORMAT", ""))) and fmt.has_grid:
        words = ",".join(map(str, grid_of(fmt).view("<u4").ravel()))
        headers, grid = (*headers, "grid_formats.cuh"), f"alignas(128) __device__ const unsigned GRID[] = {{{words}}};\n"
    names = *headers, *_OWN_HEADERS.get(file, ()), file
    return grid + "".join(f'#line 1 "{name}"\n{(_KERNELS / name).read_text()}' for name in names)


def options_for(defines: dict[str, Any]) -> tuple[str, ...]:
    return ("--std=c++17", *(f"-D{name}={value}" for name, value in defines.items()))


def attention_defines(op: RopeAndCache | Attention, cache_groups: int = 1) -> dict[str, Any]:
    """What attention.cu is compiled for. Zero stands for none."""
    codec, sinks = op.cache.codec, op.cache.sinks
    defines: dict[str, Any] = {
        "HEAD_SIZE": op.cache.head_size,
        "CACHE_GROUPS": cache_groups,
        "WINDOW": op.window if isinstance(op, Attention) else 0,
        "SINKS": sinks.tokens if sinks and op.sink_queries else 0,
        **{name.upper(): getattr(sinks, name, 0) for name in ("sink_pages", "ring_pages", "last_place")},
        "KEY_BITS": codec.keys.bits if codec else 0,
        "HAS_SKETCH": int(bool(codec and codec.has_sketch)),
    }
    if codec:
        defines |= {"VALUE_BITS": codec.values.bits, "IS_TURBO": int(codec.keys.is_turbo)}
        for name, part in (("KEY", codec.keys), ("VALUE", codec.values), ("SKETCH", SKETCH)):
            for half in range(2):
                levels = bytes(level % 256 for level in part.levels[8 * half : 8 * half + 8])
                defines[f"{name}_LEVELS_{half}"] = f"{int.from_bytes(levels, 'little')}ull"
    return defines
