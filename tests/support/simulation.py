"""A real coordinator's `Cluster` under a fake clock, with workers that are only a few lines of Python.

Their "model" hashes what the cache pages really hold, so a lost, repeated or misplaced token changes the answer.
"""

import heapq
from collections import deque
from dataclasses import dataclass, field
from itertools import count

from layerline.coordinator.clock import Clock
from layerline.coordinator.cluster import Cluster
from layerline.coordinator.serving.admission import check_capacity
from layerline.coordinator.serving.generation import Reply
from layerline.engine.graph.batch import Batch
from layerline.engine.graph.footprint import footprint
from layerline.engine.kv_cache.pages import PAGE_TOKENS
from layerline.engine.requests.request import Request
from layerline.engine.sampling.params import Sampling
from layerline.proto import worker_pb2 as pb
from layerline.proto.coordinator_pb2 import LinkStatus

POISON = 999  # a prompt that starts with this makes the first stage fail
SILENCE, TICK = 2.0, 0.5
_MEMORY = 2_900_000  # two workers hold the tiny model, and one does not
_SAMPLING = Sampling(seed=0)


def next_token(text):
    return hash(tuple(text)) % 900


def expected_answer(prompt, length):
    text = list(prompt)
    for _ in range(length):
        text.append(next_token(text))
    return text[len(prompt) :]


@dataclass
class FakePipeline:
    workers: dict = field(default_factory=dict)  # by stage
    layers: int = 0  # that its workers have been told to load
    addresses: dict = field(default_factory=dict)
    steps: deque = field(default_factory=deque)  # (id, batch, iterations left)
    cache: dict = field(default_factory=dict)  # (page, offset) -> token
    ended_early: set = field(default_factory=set)


class FakeWorker:
    def __init__(self, world, name):
        self.world, self.name, self.member = world, name, None
        self.is_frozen = self.hangs = self.fails_step = self.fails_load = self.is_drained = False
        self.epochs, self.received = {}, 0  # the bytes that each epoch's stages take
        self.labels, self.memory, self.heard_of = {}, _MEMORY, set()

    @property
    def is_running(self):
        return self.member is not None and not self.is_frozen

    def start(self):
        offer = pb.DeviceOffer(backend="cpu", memory_pool="host", free_memory=self.memory, max_rows=192)
        instance = str(next(self.world.numbers))
        hello = pb.Hello(name=self.name, instance=instance, machine=self.name, address=self.name, devices=[offer])
        hello.labels.update(self.labels)
        hello.rule_id = self.world.cluster.policy.rule_for(self.name, self.labels).identity()
        hello.devices[0].nominal_speed = 1e9
        self.is_frozen = self.hangs = False
        self.epochs, self.received = {}, 0
        self.member = self.world.cluster.fleet.join(hello, "")

    def kill(self):
        member, self.member = self.member, None
        member.last_heard = self.world.now
        self.world.cluster.fleet.lose(member, member.session)

    def thaw(self):
        self.is_frozen = False
        if not self.world.cluster.fleet.has(self.member):
            self.start()
        elif self.member.is_away:
            self.world.cluster.welcome_back(self.member, self.member.hello)

    def tell(self, **event):
        self.world.cluster.take_event(self.member, pb.WorkerEvent(received=self.received, **event))

    def report(self, address, **report):
        self.tell(report=pb.StageReport(address=address, **report))

    def obey(self):
        """Returns whether there was an order."""
        session = self.member.session
        if session.empty():
            return False
        while self.is_running and not session.empty():
            if (order := session.get_nowait()) and order.number > self.received:
                self.received = order.number
                self._obey(order)
        return True

    def _size_of(self, load):
        key = load.first_layer, load.last_layer + 1, load.limits.rows
        if key not in self.world.footprints:
            self.world.footprints[key] = footprint(self.world.model.family.program(range(*key[:2])), key[2])
        return self.world.footprints[key].total(load.limits.pages)

    def _obey(self, order):
        pipelines = self.world.pipelines
        match order.WhichOneof("order"):
            case "survey":
                links = [
                    LinkStatus(
                        target=peer, seconds=1e-4, speed=1e8, problem="no answer" * self.world.is_cut(self.name, peer)
                    )
                    for peer in order.survey.peers
                ]
                self.heard_of.add(order.survey.model.name)
                speeds = [pb.Speed(single=1e9, batched=1e9)]
                self.tell(findings=pb.Findings(id=order.survey.id, speeds=speeds, links=links))
            case "load":
                address = order.load.address
                assert not self.is_drained, "a drained worker was given layers"
                pipeline = pipelines.setdefault(address.epoch, FakePipeline())
                pipeline.workers[address.stage], pipeline.addresses[address.stage] = self, address
                pipeline.layers += order.load.last_layer + 1 - order.load.first_layer
                self.epochs[address.epoch] = self.epochs.get(address.epoch, 0) + self._size_of(order.load)
                assert sum(self.epochs.values()) <= self.memory, "more was loaded than there is memory for"
                self.world.loads += [order.load.model.name] * (address.stage == 0)
                if self.fails_load:
                    self.fails_load = False
                    self.report(address, failure="out of memory")
                elif not self.hangs:
                    self.report(address, loaded=pb.Loaded())
            case "unload":
                self.epochs.pop(order.unload.epoch, None)
                pipelines.pop(order.unload.epoch, None)
            case "step" if pipeline := pipelines.get(order.step.address.epoch):
                pipeline.steps.append((order.step.id, Batch.decode(order.step.batch), order.step.iterations))
            case "end_iterations" if pipeline := pipelines.get(order.end_iterations.address.epoch):
                pipeline.ended_early.add(order.end_iterations.step)
            case "drained":
                self.is_drained = order.drained


class World:
    def __init__(self, model, policy, names, **traits):
        """Every model of the policy is `model`. Each of `traits` has a value of that attribute for each worker."""
        self.now, self.numbers, self.model, self.footprints, self.loads = 0.0, count(), model, {}, []
        clock = Clock(lambda: self.now, lambda: self.now)
        self.cluster = Cluster(policy, [model] * len(policy.models), silence=SILENCE, clock=clock)
        self.deployment = next(iter(self.cluster.deployments.values()))
        self.workers = {name: FakeWorker(self, name) for name in names}
        self.pipelines, self.cut_links = {}, set()
        self._reported_cuts, self._timers = set(), []
        for index, worker in enumerate(self.workers.values()):
            vars(worker).update({name: values[index] for name, values in traits.items()})
            worker.start()

    @property
    def is_quiet(self):
        """Every fault has been mended."""
        return not self._timers

    def is_cut(self, source, target):
        return (source, target) in self.cut_links

    def later(self, seconds, action):
        heapq.heappush(self._timers, (self.now + seconds, next(self.numbers), action))

    def ask(self, prompt, length, model=""):
        deployment = self.cluster.deployment(model)
        check_capacity(deployment, 1)
        request = Request(prompt=prompt, sampling=_SAMPLING, max_tokens=length, ignore_end=True)
        (generation,) = Reply([deployment.prepare(request, deployment.most_context)]).generations
        deployment.open([generation])
        return generation

    def states(self):
        return {name: deployment.state for name, deployment in self.cluster.deployments.items()}

    def run_until(self, condition, seconds):
        deadline = self.now + seconds
        while not condition():
            assert self.now < deadline, [(d.state, d.detail) for d in self.cluster.deployments.values()]
            self.tick()

    def tick(self):
        """Half a second, in which each step in flight goes round once."""
        self.now += TICK
        while self._timers and self._timers[0][0] <= self.now:
            heapq.heappop(self._timers)[-1]()
        for worker in self.workers.values():
            member = worker.member
            if worker.is_running:
                member.last_heard = self.now
            elif member and member.session and self.now - member.last_heard >= SILENCE:
                self.cluster.fleet.lose(member, member.session)
        self.cluster.tick()
        self._deliver_orders()
        for epoch, pipeline in list(self.pipelines.items()):
            self._run_steps(epoch, pipeline)
        self._deliver_orders()

    def _deliver_orders(self):
        while [worker for worker in self.workers.values() if worker.is_running and worker.obey()]:
            pass

    def _run_steps(self, epoch, pipeline):
        workers = [pipeline.workers[stage] for stage in sorted(pipeline.workers)]
        is_open = pipeline.layers == self.model.family.layers
        is_open &= all(one.is_running and epoch in one.epochs and not one.hangs for one in workers)
        for stage, worker in pipeline.workers.items():
            following = pipeline.workers.get((stage + 1) % len(workers), worker)
            is_cut = self.is_cut(worker.name, following.name)
            is_open &= not is_cut
            if worker.is_running and is_cut != ((epoch, stage) in self._reported_cuts):
                self._reported_cuts ^= {(epoch, stage)}
                worker.report(pipeline.addresses[stage], link_problem="the connection broke" * is_cut)
        for _ in range(len(pipeline.steps) * is_open):
            step, batch, iterations = pipeline.steps.popleft()
            tokens, is_poisoned = self._compute(pipeline.cache, batch)
            if is_poisoned or any(worker.fails_step for worker in workers):
                failing = next((s for s, worker in pipeline.workers.items() if worker.fails_step), 0)
                pipeline.workers[failing].fails_step = False
                pipeline.workers[failing].report(
                    pipeline.addresses[failing], failure="the kernel has failed", step=step
                )
                return
            is_final = iterations == 1 or step in pipeline.ended_early
            if not is_final:
                pipeline.steps.append((step, batch.followed_by(tokens), iterations - 1))
            address, busy = pipeline.addresses[len(workers) - 1], [self.now] * len(workers)
            workers[-1].tell(
                result=pb.StepResult(address=address, step=step, tokens=tokens, is_final=is_final, busy_seconds=busy)
            )

    def _compute(self, cache, batch):
        for _, source, target in batch.copies.tolist():
            cache[target] = list(cache[source])
        tokens, rows, is_poisoned = [], iter(batch.tokens.tolist()), False
        columns = batch.block_table[..., 0], batch.positions, batch.counts, batch.outputs
        for table, position, length, outputs in zip(*(column.tolist() for column in columns), strict=True):
            for at in range(position, position + length):
                cache.setdefault(table[at // PAGE_TOKENS], [None] * PAGE_TOKENS)[at % PAGE_TOKENS] = next(rows)
            text = [token for page in table[: (position + length - 1) // PAGE_TOKENS + 1] for token in cache[page]]
            is_poisoned |= text[0] == POISON
            tokens += [next_token(text[: position + length])] * outputs
        return tokens, is_poisoned
