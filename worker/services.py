"""The parts of a worker that its stages and its profiling use: devices, weights and connections."""

from collections.abc import Callable
from dataclasses import dataclass

import grpc

from ..proto import worker_pb2 as pb
from .devices import Devices
from .weights.store import WeightStore


@dataclass(frozen=True)
class Services:
    devices: Devices
    weights: WeightStore
    tell_coordinator: Callable[[pb.WorkerEvent], None]
    deliver_here: Callable[[pb.Step], None]
    dial: Callable[[str, str], grpc.Channel]  # (an identity or none, an address) of another worker
    check_device: Callable[[int], None]  # by device, after a failure on it
