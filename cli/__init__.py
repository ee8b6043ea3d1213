"""Thin commands. Each imports what it needs when it runs, so that `--help` and workers start quickly."""

import os

# Read when NumPy loads. OpenBLAS's threads would spin against our own, and only the reference backend has use for them.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
