"""What a worker lends to its stages and surveys."""

from collections.abc import Callable
from dataclasses import dataclass

import grpc

from ..proto import worker_pb2 as pb
from .devices import Devices
from .weights.store import WeightStore


@dataclass(frozen=True)
class Host:
    devices: Devices
    weights: WeightStore
    tell_coordinator: Callable[[pb.WorkerEvent], None]
    deliver_here: Callable[[pb.Step], None]
    dial: Callable[[str, str], grpc.Channel]  # (an identity or none, an address) of another worker
    check_device: Callable[[int], None]  # by slot, after a failure on it
