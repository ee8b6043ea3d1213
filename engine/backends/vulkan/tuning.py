"""The backend's knobs. VULKAN_TUNING overrides them, as in `cooperative_matrices=0,block_rows=64`."""

from dataclasses import dataclass, replace

from ..gpu.tuning import read_settings

VARIABLE = "VULKAN_TUNING"
FAST_PATHS = ("subgroups", "integer_dot", "cooperative_matrices")


@dataclass(frozen=True)
class Tuning:
    validate: bool = False  # loads the Khronos validation layer, and makes whatever it reports an error

    # Each is used only if the device has it.
    subgroups: bool = True
    integer_dot: bool = True
    cooperative_matrices: bool = True

    vector_limit: int = 16  # steps of up to this many rows use matvec.comp, and split their attention
    vector_tokens: int = 8
    vector_threads: int = 512
    vector_in_flight: int = 2

    block_rows: int = 128
    block_tokens: int = 128
    block_depth: int = 2
    block_threads: int = 256

    attention_threads: int = 128
    attention_queries: int = 16
    attention_in_flight: int = 16
    attention_subgroups: int = 4  # with cooperative matrices,
    attention_head_limit: int = 256  # which are used for heads up to this size
    attention_splits: int = 32

    delta_threads: int = 128
    allocation_kib: int = 1 << 20  # no single allocation is larger
    submit_ms: int = 256  # a step that may take longer is cut into several submits

    def overridden(self) -> "Tuning":
        """With the settings of the environment."""
        return replace(self, **_settings())


def undecided_paths(offered: Tuning) -> tuple[str, ...]:
    """The fast paths that the environment leaves to be timed."""
    return tuple(name for name in FAST_PATHS if getattr(offered, name) and name not in _settings())


# A software device spends most of its time compiling, and small kernels compile several times faster.
SOFTWARE = Tuning(
    vector_tokens=1,
    vector_threads=64,
    vector_in_flight=1,
    block_rows=32,
    block_tokens=32,
    block_depth=1,
    block_threads=64,
    attention_threads=64,
    attention_queries=4,
    attention_in_flight=4,
    attention_head_limit=16,
    submit_ms=8192,
)

# Every number is a power of two in its range.
_RANGES = {
    "vector_limit": (1, 64),
    "vector_tokens": (1, 8),
    "vector_threads": (16, 1024),
    "vector_in_flight": (1, 8),
    "block_rows": (32, 256),
    "block_tokens": (32, 256),
    "block_depth": (1, 4),
    "block_threads": (64, 512),
    "attention_threads": (64, 256),
    "attention_queries": (4, 16),
    "attention_in_flight": (2, 32),
    "attention_subgroups": (1, 8),
    "attention_head_limit": (1, 256),
    "attention_splits": (1, 64),
    "delta_threads": (32, 256),
    "allocation_kib": (64, 1 << 20),
    "submit_ms": (1, 1 << 16),
}


def _settings() -> dict[str, int | bool]:
    return read_settings(VARIABLE, Tuning(), _RANGES)
