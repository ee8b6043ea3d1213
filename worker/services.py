"""The parts of a worker that its stages and its profiling use: devices, weights and connections."""

from collections.abc import Callable
from dataclasses import dataclass

from ..proto import worker_pb2 as pb
from .devices import Devices
from .transport.connections import Connection
from .weights.store import WeightStore


@dataclass(frozen=True)
class Services:
    devices: Devices
    weights: WeightStore
    tell_coordinator: Callable[[pb.WorkerEvent], None]
    deliver_here: Callable[[pb.Step], None]
    connect: Callable[[pb.Route], Connection]  # to another worker
    check_device: Callable[[int], None]  # by device, after a failure on it
