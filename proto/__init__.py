"""The wire protocol: .proto files, their generated stubs (`make stubs`), and gRPC channels."""

import os
import sys
from functools import cache

# Read when gRPC loads. Its own log lines would bury our one-line errors, and its fork handlers upset subprocesses.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

# gRPC's own resolver knows neither mDNS nor NetBIOS. A program that has used gRPC before has fixed that choice.
_resolver = os.environ.setdefault("GRPC_DNS_RESOLVER", "native")
GRPC_ASKS_THE_SYSTEM = _resolver == "native" and "grpc" not in sys.modules

# The version of worker.proto. A coordinator and its workers must have the same one.
PROTOCOL = 2


@cache
def own_version() -> str:
    from importlib.metadata import PackageNotFoundError, version

    try:
        return version("layerline")
    except PackageNotFoundError:  # it runs from a copy of the source
        return "unknown"
