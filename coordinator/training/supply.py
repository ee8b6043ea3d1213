"""What the fleet offers a training job."""

from collections.abc import Collection
from dataclasses import replace
from statistics import fmean

from ..fleet.member import TRAINING_CPU, Member
from ..planning.packing import Usage, left_over
from ..planning.supply import Node, Speed, Supply
from ..serving.model_workers import ModelWorkers

# Multiplications a second, for each nominal byte of weights a second.
_CPU_PRODUCTS, _GPU_PRODUCTS = 4, 100
_CPU_NOMINAL_SPEED = 40e9


def training_supply(
    workers: ModelWorkers, taken: Usage, failed: Collection[tuple[Member, int]], uses_all: bool
) -> Supply:
    """The devices that have the backward ops, less what served models have `taken` of them.

    They are in the order of the layers on their disks, so that few have to fetch any. With `uses_all`, each worker is
    to be one stage instead, in the order of their names.
    """
    fleet, key, nodes = workers.fleet, workers.model.key, list[Node]()
    supply = workers.supply(measured=False)
    members = [member for member in fleet.in_order() if member.name in supply.workers]
    for member in members if uses_all else sorted(members, key=lambda member: fmean(member.stored.get(key) or [0])):
        hello, devices = (
            member.hello,
            fleet.devices(member, member.speeds.get(key) or member.nominal_speeds(), for_training=True),
        )
        limit = hello.gpu_layers if hello.HasField("gpu_layers") else None
        own = [
            node if node.is_host else replace(node, max_layers=limit)
            for node, offer in zip(devices, hello.devices, strict=True)
            if offer.trains and (node.is_host or limit != 0)
        ]
        if hello.has_cpu_for_training:
            shares = [node.memory if node.host_memory is None else node.host_memory for node in devices]
            memory = min(sum(shares), hello.devices[0].memory_limit or hello.host_memory)
            own = [Node(member.name, TRAINING_CPU, "cpu", "", memory, Speed(_CPU_NOMINAL_SPEED, 0), 0)]
        nodes += [node for node in own if (member, node.device_index) not in failed][: 1 if uses_all else None]
    for index, node in enumerate(nodes):
        if not node.speed.products:
            products = node.speed.single * (_CPU_PRODUCTS if node.is_host else _GPU_PRODUCTS)
            nodes[index] = replace(node, speed=node.speed._replace(products=products))
    return left_over(replace(supply, nodes=tuple(nodes)), taken)


def why_on_cpu(member: Member, node: Node) -> str:
    idle = [offer.backend for offer in member.hello.devices if not offer.trains]
    return f"it trains on its CPU, since the {idle[0]} backend has no backward ops" if idle and node.is_host else ""
