"""Runs pytest with the C kernels under AddressSanitizer, on Linux with GCC: `python tests/under_sanitizer.py ARGS`."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
LIBRARY = ROOT / "build" / "sanitized.so"

if "libasan" not in os.environ.get("LD_PRELOAD", ""):
    LIBRARY.parent.mkdir(exist_ok=True)
    flags = "-O1 -g -march=native -ffp-contract=off -fsanitize=address -fPIC -shared -pthread".split()  # noqa: SIM905
    subprocess.run(["gcc", *flags, *ROOT.glob("engine/backends/cpu/kernels/*.c"), "-lm", "-o", LIBRARY], check=True)
    # C++'s library must be there from the start too, for the sanitizer to find its exceptions.
    runtimes = (subprocess.getoutput(f"gcc -print-file-name={name}") for name in ("libasan.so", "libstdc++.so"))
    settings = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1"}
    os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | settings)

from layerline.engine.backends.cpu import library, lowering, memory  # noqa: E402

# The sanitizer sees the ends only of what malloc gives out, so each array gets an allocation of its own.
library._path = lambda isa: str(LIBRARY) if isa == "generic" else None
lowering.allocate = lambda size: np.zeros(size, np.uint8)
memory.Arena.take = lambda arena, size: vars(arena).setdefault(str(len(vars(arena))), np.zeros(size, np.uint8))
sys.exit(pytest.main(["--capture=sys", *sys.argv[1:]]))  # or the sanitizer's report would be lost
