"""The wire protocol: .proto files, their generated stubs (`make stubs`), and gRPC channels."""

import os

# Read when gRPC loads. Its own log lines would bury our one-line errors, and its fork handlers upset subprocesses.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

# The range of worker protocol versions that this release speaks.
OLDEST_PROTOCOL = 2
NEWEST_PROTOCOL = 2
