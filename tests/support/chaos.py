"""Seeded faults against a cluster with TLS that streams all the while. Any broken promise is an AssertionError."""

import random
import signal
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager

import psutil
from layerline.client import LayerlineError, Sampling
from layerline.engine import Model

from support.network import HUB
from support.processes import LAYERLINE, UNFORKED, eventually

STREAMS = 8
CONTEXT = 1024
WORKERS = "abcde"  # two faults overlap at most, and any three workers hold one model, but all five do not hold two
KINDS = "kill", "restart", "stop", "terminate", "unplug", "part", "move", "swap", "kill coordinator", "end coordinator"
HANG_SECONDS = 120

# Greedy, seeded, and seeded within a grammar.
_STYLES = [
    (Sampling(temperature=0, repeat_penalty=1.3), {"ignore_end": True}),
    (Sampling(temperature=1.2, seed=3), {"ignore_end": True, "stop": ["this never comes"]}),
    (Sampling(temperature=0, frequency_penalty=1), {"ignore_end": True}),
    (Sampling(temperature=1.2, seed=4), {"grammar": 'root ::= ([a-m]{3} [0-9] " "){400}'}),
]


class Chaos:
    def __init__(self, hosts, model, memory, seed, silence, tokens, goal="latency", program=LAYERLINE):
        """`program` is for the workers. The coordinator and one worker are never forked, to show how they exit."""
        self._program = program
        self._hosts, self._memory, self._silence, self._chance = hosts, memory, silence, random.Random(seed)
        self._jobs = [
            (f"Tell story number {number}.", sampling, options | {"max_tokens": tokens})
            for number, (sampling, options) in enumerate(_STYLES * (STREAMS // len(_STYLES)))
        ]
        with Model(model, backend="cpu", context=CONTEXT) as local:
            self._expected = [local.generate(prompt, sampling, **options) for prompt, sampling, options in self._jobs]
        self._problems, self._is_over, self._busy = [], False, set()
        self._heard, self._pauses = [time.monotonic()] * STREAMS, [0.0] * STREAMS
        self._answers, self._tokens = [0] * STREAMS, [0] * STREAMS
        self._swaps = []
        entry = {"source": str(model), "context": CONTEXT, "cache_tokens": 2 * CONTEXT, "goal": goal}
        models = [entry | {"name": "main"}, entry | {"name": "other", "preload": False}]
        hosts.coordinator(model, "--silence", silence, fleet={"models": models}, program=UNFORKED)
        for name in WORKERS:
            self._start(name)
        eventually(self._is_whole, HANG_SECONDS)

    def run(self, faults):
        kinds = [KINDS[index % len(KINDS)] for index in range(faults)]
        self._chance.shuffle(kinds)
        self._answer(0, "main")  # a client waits for a coordinator only once it has been served
        self._heard, waiting, outlived = [time.monotonic()] * STREAMS, list(kinds), 0
        streams = [threading.Thread(target=self._stream, args=(index,), daemon=True) for index in range(STREAMS)]
        for stream in streams:
            stream.start()
        while waiting:
            with ExitStack() as faulty:
                together, must_outlive = self._chance.choice([1, 1, 2]), self._chance.random() < 0.5
                for kind in waiting[:together]:
                    faulty.enter_context(self._fault(kind))
                    time.sleep(self._chance.uniform(0.2, 1.5) * self._silence)
                if must_outlive:
                    self._wait_for_tokens()
                    outlived += len(waiting[:together])
                del waiting[:together]
            eventually(lambda: self._check() and not any(swap.is_alive() for swap in self._swaps), HANG_SECONDS)
            self._wait_for_tokens()
            eventually(lambda: self._check() and len(self._present()) >= len(WORKERS) - 1, HANG_SECONDS)
        self._is_over = True
        eventually(lambda: self._check() and not any(stream.is_alive() for stream in streams), 10 * HANG_SECONDS)
        return {"faults": dict(Counter(kinds)), "outlived": outlived, **self._final_checks()}

    @contextmanager
    def _fault(self, kind):
        if kind == "swap":
            self._swaps.append(threading.Thread(target=self._answer, args=(0, "other"), daemon=True))
            self._swaps[-1].start()
            yield
        elif kind.endswith("coordinator"):
            self._hosts.restart_coordinator(signal.SIGKILL if kind.startswith("kill") else signal.SIGTERM)
            yield
        else:
            yield from self._worker_fault(kind)

    def _worker_fault(self, kind):
        hosts, holders, place, aims = self._hosts, self._hosts.holders(), self._chance.random(), self._chance.random()
        free = [name for name in WORKERS if name not in self._busy]
        targets = ([name for name in holders if name in free] if aims < 0.85 else []) or free
        name = targets[int(place * len(targets))]
        self._busy.add(name)
        if kind in ("kill", "restart", "terminate"):
            hosts.running[name].send_signal(signal.SIGTERM if kind == "terminate" else signal.SIGKILL)
            if kind != "restart":
                yield
            hosts.running[name].wait(HANG_SECONDS)
            self._start(name)
            if kind == "restart":
                yield
        elif kind == "move":
            hosts.move(name)
            yield
        else:
            peer = next(other for other in [*targets, *free] if other != name)
            faults = {"stop": hosts.frozen(name), "unplug": hosts.unplugged(name), "part": hosts.parted(name, peer)}
            with faults[kind]:
                yield
        self._busy.remove(name)

    def _start(self, name):
        self._hosts.worker(name, "--memory", self._memory, program=UNFORKED if name == WORKERS[-1] else self._program)

    def _stream(self, index):
        while not (self._is_over or self._problems):
            self._answer(index, "main")

    def _answer(self, index, model):
        (prompt, sampling, options), expected = self._jobs[index], self._expected[index]
        text, tokens = "", []
        try:
            for piece in self._hosts.client.stream(prompt, sampling, model=model, **options):
                text, tokens, now = text + piece.text, tokens + piece.tokens, time.monotonic()
                self._pauses[index], self._heard[index] = max(self._pauses[index], now - self._heard[index]), now
                self._tokens[index] += len(piece.tokens)
        except LayerlineError as error:
            self._problems.append(f"stream {index} of {model} failed: {error}")
            return
        if (text, tokens) != (expected.text, expected.tokens):
            self._problems.append(f"stream {index} of {model} gave {tokens}, and not {expected.tokens}")
        if len({stage.worker for stage in piece.completion.stages}) < 2:
            self._problems.append("one worker holds the whole model: give each less memory")
        self._answers[index] += 1

    def _wait_for_tokens(self):
        before = sum(self._tokens)
        eventually(lambda: self._check() and sum(self._tokens) > before + 2 * STREAMS, HANG_SECONDS)

    def _check(self):
        assert not self._problems, self._problems
        assert self._is_over or time.monotonic() - min(self._heard) < HANG_SECONDS, "a stream hangs"
        ended = {name: code for name, process in self._hosts.running.items() if (code := process.poll()) is not None}
        assert self._busy.issuperset(ended), f"{ended} ended by themselves"
        return True

    def _present(self):
        return [worker for worker in self._hosts.status()["workers"] if worker["state"] in ("serving", "spare")]

    def _is_whole(self):
        return len(self._present()) == len(WORKERS) and self._hosts.model()["ready"]

    def _final_checks(self):
        hosts = self._hosts
        eventually(self._is_whole, HANG_SECONDS)
        eventually(lambda: (model := hosts.model())["pages_in_use"] == model["active_requests"] == 0)
        threads = max(psutil.Process(hosts.running[name].pid).num_threads() for name in WORKERS)
        for name in (HUB, *WORKERS):
            hosts.running[name].terminate()
        assert [process.wait(HANG_SECONDS) for process in hosts.running.values()] == [0] * (1 + len(WORKERS))
        eventually(lambda: not hosts.process_ids())
        assert not [name for name in hosts.running if "Traceback" in hosts.log(name)]
        return {
            "answers": sum(self._answers),
            "tokens": sum(self._tokens),
            "plans": hosts.log(HUB).count("Placing"),
            "swaps": hosts.log(HUB).count("to make room for"),
            "resumed_in_place": hosts.log(HUB).count("carries on"),
            "longest_pause_s": round(max(self._pauses), 1),
            "most_threads_in_a_worker": threads,
        }
