"""The backend's knobs. WEBGPU_TUNING overrides them, as in `packed_dot=0,block_rows=64`."""

from dataclasses import dataclass, replace

from ..gpu.tuning import read_settings
from .gpu import MOST_BINDING_BYTES, MOST_THREADS, Abilities

VARIABLE = "WEBGPU_TUNING"
FAST_PATHS = ("f16", "subgroups", "packed_dot")


@dataclass(frozen=True)
class Tuning:
    # Each is used only if the device has it.
    f16: bool = True
    subgroups: bool = True
    packed_dot: bool = True
    binding_kib: int = MOST_BINDING_BYTES >> 10

    memory_mib: int = 0  # of a discrete GPU, in place of what its Vulkan driver says
    constant_sizes: bool = True  # steps of one row get shaders of their own
    in_flight: int = 4  # loads that a thread starts before it uses the first, in the small shaders
    row_threads: int = 256

    vector_limit: int = 16  # steps of up to this many rows use matvec.wgsl
    packed_rows: int = 1  # and those of at least this many round their activations to 8 bits
    vector_tokens: int = 8
    vector_threads: int = 256
    vector_in_flight: int = 2

    block_rows: int = 128
    block_tokens: int = 64
    patch_rows: int = 8
    patch_tokens: int = 8

    attention_threads: int = 128
    attention_queries: int = 16
    attention_in_flight: int = 16
    attention_splits: int = 32

    def overridden(self) -> "Tuning":
        """With the settings of the environment."""
        return replace(self, **settings())

    def within(self, abilities: Abilities) -> "Tuning":
        paths = {name: getattr(self, name) and getattr(abilities, name) for name in FAST_PATHS}
        return replace(self, binding_kib=min(self.binding_kib, abilities.binding_bytes >> 10), **paths)


# A software device spends most of its time compiling, and small shaders compile several times faster.
SOFTWARE = Tuning(
    constant_sizes=False,
    in_flight=1,
    row_threads=32,
    vector_tokens=1,
    vector_threads=16,
    vector_in_flight=1,
    block_rows=16,
    block_tokens=16,
    patch_rows=4,
    patch_tokens=2,
    attention_threads=32,
    attention_queries=4,
    attention_in_flight=2,
    attention_splits=4,
)

# These are powers of two.
_RANGES = {
    "binding_kib": (64, MOST_BINDING_BYTES >> 10),
    "in_flight": (1, 16),
    "row_threads": (32, MOST_THREADS),
    "vector_limit": (1, 64),
    "packed_rows": (1, 64),
    "vector_tokens": (1, 8),
    "vector_threads": (16, MOST_THREADS),
    "vector_in_flight": (1, 8),
    "block_rows": (16, 128),
    "block_tokens": (16, 128),
    "patch_rows": (2, 8),
    "patch_tokens": (2, 16),
    "attention_threads": (32, MOST_THREADS),
    "attention_queries": (4, 16),
    "attention_in_flight": (1, 32),
    "attention_splits": (1, 64),
}


def settings() -> dict[str, int | bool]:
    return read_settings(VARIABLE, Tuning(), _RANGES)
