"""Answers that are kept streaming while something is done to the cluster, and must come out as if nothing had."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from layerline.client import Sampling
from layerline.engine import Model

from support.processes import eventually

SEEDED = Sampling(temperature=1.2, seed=9, repeat_penalty=1.1)


class Job:
    """A seeded answer, one within a grammar, and one that ends at a stop string."""

    def __init__(self, model, tokens=150):
        with Model(model, backend="cpu") as local:
            text = local.generate("hi", SEEDED, max_tokens=tokens, ignore_end=True).text
            self.options = [
                {"max_tokens": tokens, "ignore_end": True},
                {"max_tokens": tokens, "grammar": 'root ::= ([a-m]{3} [0-9] " "){400}'},
                {"max_tokens": tokens, "ignore_end": True, "stop": [text[-30:-10]]},
            ]
            self.expected = [local.generate("hi", SEEDED, **options) for options in self.options]
        assert self.expected[-1].finish_reason == "stop"

    @contextmanager
    def streaming(self, processes):
        streams = Streams(self, processes.client)
        try:
            streams.wait_for_tokens()
            yield streams
            streams.wait_for_tokens()
        finally:
            streams.is_over = True
        for future in streams.futures:
            future.result(timeout=120)


class Streams:
    def __init__(self, job, client):
        self.is_over, self._counts = False, [0] * len(job.options)
        pool = ThreadPoolExecutor(len(job.options))
        self.futures = [pool.submit(self._repeat, job, client, index) for index in range(len(job.options))]

    def wait_for_tokens(self):
        wanted = [count + 40 for count in self._counts]

        def have_come():
            for future in self.futures:
                assert not future.done(), future.result()
            return all(count > least for count, least in zip(self._counts, wanted, strict=True))

        eventually(have_come, seconds=120)

    def _repeat(self, job, client, index):
        while not self.is_over:
            text, tokens = "", []
            for piece in client.stream("hi", SEEDED, **job.options[index]):
                text, tokens = text + piece.text, tokens + piece.tokens
                self._counts[index] += len(piece.tokens)
            assert (text, tokens) == (job.expected[index].text, job.expected[index].tokens)
            assert len({stage.worker for stage in piece.completion.stages}) >= 2
