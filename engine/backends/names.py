"""Backend names as users write them. A kind name stands for its members, best first."""

from difflib import get_close_matches

BACKEND_FAMILIES = {
    "cuda": ("cuda13", "cuda12"),
    "vulkan": ("vulkan",),
    "metal": ("metal",),
    "webgpu": ("webgpu",),
    "cpu": ("avx512", "avx2", "avx", "neondot", "neon", "generic"),
    "reference": ("reference",),
}
DEFAULT_PREFERENCE = ("cuda", "vulkan", "metal", "webgpu", "cpu")
BACKEND_NAMES = tuple(dict.fromkeys(name for kind, members in BACKEND_FAMILIES.items() for name in (kind, *members)))


def backend_name(text: str) -> str:
    name = text.strip().lower()
    if name not in BACKEND_NAMES:
        close = get_close_matches(name, BACKEND_NAMES, n=1)
        remedy = f"did you mean {close[0]}?" if close else f"use one of {', '.join(BACKEND_NAMES)}"
        raise ValueError(f"there is no backend {text!r}: {remedy}")
    return name


def members(*names: str) -> list[str]:
    """The specific backends that these names stand for, in order."""
    return list(dict.fromkeys(member for name in names for member in BACKEND_FAMILIES.get(name, (name,))))


def backend_kind(backend: str) -> str:
    return next(kind for kind, names in BACKEND_FAMILIES.items() if backend in names)


def row_step(backend: str) -> int:
    """The backend pads each row of a matrix to a multiple of so many values. Smaller paddings are not counted."""
    return 256 if backend in ("cuda", *members("cuda")) else 1
