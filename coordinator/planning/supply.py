"""What a fleet has to offer."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ...engine.backends.names import members
from ...engine.runtime.offload import Overrides
from ...engine.runtime.speed import Speed

LOCAL_HOP_SECONDS = 0.00005  # between two devices of one worker


@dataclass(frozen=True)
class Node:
    """One device of one worker."""

    worker: str
    device_index: int  # among the worker's devices
    backend: str
    device: str
    memory: int
    speed: Speed
    rows: int  # the most that a step may have
    max_layers: int | None = None
    is_overflow: bool = False  # the CPU of a worker with a GPU
    overrides: Overrides = ()  # what this device leaves to `helper`
    helper: "Node | None" = None
    host_memory: int | None = None  # a GPU's share of its machine's, for offloaded pages; None if it is not known
    ram: "Node | None" = None  # in a search: the CPU whose memory may take the experts that this GPU has no room for
    ram_layers: tuple[int, ...] = ()  # in a plan: the layers whose experts `helper` keeps for that reason
    streams: bool = False  # steps of many rows bring the experts in host memory to the GPU
    gpu: str = ""  # equal for the nodes of workers that share a GPU
    declined: tuple[int, ...] = ()  # the layers that a tab cannot run

    @property
    def is_host(self) -> bool:
        return self.backend in ("cpu", *members("cpu", "reference"))  # a described fleet may name the family


class Link(NamedTuple):
    seconds: float  # one way, for a small message
    speed: float  # bytes a second


TYPICAL_LINK = Link(0.0005, 100e6)  # gigabit Ethernet


@dataclass(frozen=True)
class Supply:
    nodes: tuple[Node, ...]  # a worker's are together, the best first
    links: Mapping[tuple[str, str], Link | None] = field(default_factory=dict)  # by (from, to); None is blocked
    default_link: Link = TYPICAL_LINK
    is_ordered: bool = False  # stages must come in the order of the nodes
    barred: tuple[str, ...] = ()  # workers that the model's `workers` leaves out
    drained: tuple[str, ...] = ()  # of those that it does not
    problem: str = ""  # why a worker that has joined cannot run the model

    @property
    def workers(self) -> list[str]:
        return list(dict.fromkeys(node.worker for node in self.nodes))

    def only(self, workers: list[str]) -> "Supply":
        return replace(self, nodes=tuple(node for node in self.nodes if node.worker in workers))

    def barring(self, workers: Collection[str]) -> "Supply":
        rest = self.only([name for name in self.workers if name not in workers])
        return replace(rest, barred=tuple(workers)) if workers else self

    def hop_seconds(self, source: Node, target: Node, size: int) -> float:
        if source.worker == target.worker:
            return 0 if source is target else LOCAL_HOP_SECONDS
        link = self.links.get((source.worker, target.worker), self.default_link)
        return link.seconds + size / link.speed if link else float("inf")


def measured_links(timings: Mapping[tuple[str, str], tuple[Link, str] | None]) -> dict[tuple[str, str], Link | None]:
    """Each timing comes with its way. Both ends time a round trip of one path, so the longer of the two is noise."""
    links: dict[tuple[str, str], Link | None] = dict.fromkeys(timings)
    for (source, target), (link, way) in ((pair, timing) for pair, timing in timings.items() if timing):
        back, way_back = timings.get((target, source)) or (link, way)
        links[source, target] = link._replace(seconds=min(link.seconds, back.seconds)) if way == way_back else link
    return links


def worker_nodes(devices: Sequence[Node], gpu_layers: int | None, overrides: Overrides) -> list[Node]:
    """A worker's devices as the planner sees them. If there are several and the last is a CPU, it is the GPUs' host."""
    if len(devices) < 2 or devices[-1].backend not in ("cpu", *members("cpu")):
        return list(devices)
    *gpus, cpu = devices
    if overrides:
        helper = replace(cpu, memory=cpu.memory // len(gpus))
        return [replace(gpu, overrides=overrides, helper=helper, rows=min(gpu.rows, cpu.rows)) for gpu in gpus]
    if gpu_layers is not None:
        gpus = [replace(gpu, max_layers=len(range(index, gpu_layers, len(gpus)))) for index, gpu in enumerate(gpus)]
    if gpu_layers == 0:
        return [cpu]
    return [*gpus, replace(cpu, is_overflow=True)]
