"""What the compiler is given for a kernel file."""

from pathlib import Path
from typing import Any

from ...graph.formats import FORMATS
from ...graph.ops import Attention, CacheOp, DeltaNet, Gating, KvCache, RecurrentOp, RopeAndCacheLatent, Route
from ...graph.sparse_ops import SparseAttention
from ...kv_cache.quantization import SKETCH
from ..grids import grid_of

_KERNELS = Path(__file__).parent / "kernels"
_HEADERS = ("common.cuh", "formats.cuh")
_PAGES = "coded_cache.cuh", "pages.cuh"
_OWN_HEADERS = {
    **dict.fromkeys(("rope.cu", "attention.cu"), _PAGES),
    "prompt_attention.cu": (*_PAGES, "prompt_tiles.cuh"),
    "hopper_attention.cu": (*_PAGES, "prompt_tiles.cuh", "hopper.cuh"),
    "hopper_matmul.cu": ("hopper.cuh", "tile_sums.cuh"),
    "staged_matmul.cu": ("tile_sums.cuh",),
    "matvec.cu": ("matvec.cuh",),
    "routing.cu": ("routing.cuh",),
    "one_row_experts.cu": ("routing.cuh", "matvec.cuh"),
    **dict.fromkeys(("delta_net.cu", "mamba.cu"), ("recurrent.cuh",)),
    **dict.fromkeys(("row_cache.cu", "choose_blocks.cu", "sparse_attention.cu"), ("row_cache.cuh",)),
    **dict.fromkeys(("train_rows.cu", "train_softmax.cu", "train_delta_rule.cu"), ("training.cuh",)),
    "train_unpack.cu": ("training.cuh", "unpack.cuh"),
    "unpack.cu": ("unpack.cuh",),
}
_WARP_HEAD_SIZE = 256  # the most that one warp's registers hold the sums of
OWN_TARGETS = {"hopper_matmul.cu": "90a", "hopper_attention.cu": "90a"}  # files that are for one kind of card
CUPY_OPTIONS = "-ftz=true", "--device-as-default-execution-space"  # what CuPy adds for the others


def source_of(file: str, defines: dict[str, Any]) -> str:
    # Joined here, not #included, because CuPy's cache would not notice a change in an included file.
    headers, grid = _HEADERS, ""
    if (fmt := FORMATS.get(defines.get("FORMAT", ""))) and fmt.has_grid:
        words = ",".join(map(str, grid_of(fmt).view("<u4").ravel()))
        headers, grid = (
            (*headers, "grid_formats.cuh"),
            f"alignas(128) __device__ const unsigned GRID[] = {{{words}}};\n",
        )
    names = *headers, *_OWN_HEADERS.get(file, ()), file
    return grid + "".join(f'#line 1 "{name}"\n{(_KERNELS / name).read_text()}' for name in names)


def options_for(defines: dict[str, Any]) -> tuple[str, ...]:
    return ("--std=c++17", *(f"-D{name}={value}" for name, value in defines.items()))


def attention_team(cache: KvCache) -> int:
    """The warps that share a head."""
    return 1 if cache.head_size <= _WARP_HEAD_SIZE else 4


def routing_defines(count: int, used: int, gates_shared: bool, route: Route | None) -> dict[str, int]:
    gating = route.gating if route else Gating()
    defines = {"EXPERTS": count, "USED": used, "GATES_SHARED": gates_shared, "HAS_BIAS": bool(route and route.bias)}
    defines["HAS_TABLE"] = bool(route and route.table)
    defines |= {name.upper(): getattr(gating, name) for name in ("score", "normalizes", "groups", "used_groups")}
    return {name: int(value) for name, value in defines.items()}


def recurrent_defines(op: RecurrentOp) -> dict[str, int]:
    defines = {name.upper(): getattr(op.state, name) for name in ("key_heads", "value_heads", "key_size", "value_size")}
    if isinstance(op, DeltaNet):
        defines |= {"IS_GROUPED": op.is_grouped, "GATES_BY_SIGMOID": op.gates_by_sigmoid, "HAS_KEPT": bool(op.kept)}
    return {"X_WIDTH": op.x.width} | {name: int(value) for name, value in defines.items()}


def sparse_attention_defines(op: SparseAttention) -> dict[str, int]:
    names = "heads", "kv_heads", "head_size", "value_start", "value_size", "block", "window"
    defines = {name.upper(): getattr(op, name) for name in names}
    return defines | {"CHOSEN": op.chosen.width - 1 if op.chosen else 0, "IS_POOLED": int(bool(op.pooled))}


def attention_defines(op: CacheOp, cache_groups: int = 1) -> dict[str, Any]:
    """What rope.cu and attention.cu are compiled for. Zero stands for none."""
    codec, sinks = op.cache.codec, op.cache.sinks
    defines: dict[str, Any] = {
        "HEAD_SIZE": op.cache.head_size,
        "LATENT": op.cache.latent,
        "TEAM": attention_team(op.cache),
        "CACHE_GROUPS": cache_groups,
        "WINDOW": op.window if isinstance(op, Attention) else 0,
        "AHEAD": op.ahead if isinstance(op, Attention) else 0,
        "AHEAD_ONLY_IN_IMAGES": int(isinstance(op, Attention) and op.ahead_only_in_images),
        "HAS_AXES": int(not isinstance(op, Attention) and bool(op.rope.axes)),
        "SINKS": sinks.tokens if sinks and not isinstance(op, RopeAndCacheLatent) and op.sink_queries else 0,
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
