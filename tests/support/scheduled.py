"""Stages in this process behind the real scheduler, with their results in plain sight."""

from itertools import pairwise

from layerline.engine.graph.batch import Batch, Limits
from layerline.engine.graph.footprint import footprint
from layerline.engine.kv_cache.sliding_window import window_pool_pages
from layerline.engine.runtime.stage import Stage
from layerline.engine.scheduling.scheduler import Scheduler

from .numbers import backend


class Scheduled:
    def __init__(self, model, where="cpu", cuts=(), rows=48, pages=96):
        family, where = model.family, backend(where, 1) if isinstance(where, str) else where
        needs, context = footprint(family.program(range(family.layers)), 0), min(1024, family.trained_context)
        window, states = needs.window, 6 * bool(needs.state)
        limits = Limits(pages, context, family.step_rows(rows), states=states, window_pages=window_pool_pages(window))
        ranges = [range(*ends) for ends in pairwise([0, *cuts, family.layers])]
        self.stages = [Stage(family, layers, where, model.file, limits) for layers in ranges]
        self.scheduler = Scheduler(model.pipeline_shape(len(ranges), limits, min(rows, 17), window))
        self.steps = []

    def run(self, sequences, answers=()):
        """Each sequence's output rows. It is made to answer with its entry in `answers`."""
        results, upcoming = {one: [] for one in sequences}, dict(zip(sequences, map(list, answers), strict=False))
        for sequence in sequences:
            self.scheduler.add(sequence)
        while step := self.scheduler.next_step():
            self.steps.append(step)
            batch = Batch.decode(Batch.of(step.chunks, step.copies).encode())
            values = self.stages[0].image_rows(batch, step.image) if step.image else None
            for iterations_left in reversed(range(step.iterations)):
                for stage in self.stages:
                    values = stage.forward(batch, values)
                for sequence, row in zip(step.sampled, values, strict=True):
                    results[sequence].append(row.copy())
                if not answers:
                    self.scheduler.complete_pooled(step.id)
                    break
                tokens = [upcoming[sequence].pop(0) for sequence in step.sampled]
                is_final = not iterations_left or not all(upcoming[sequence] for sequence in step.sampled)
                self.scheduler.complete(step.id, tokens, is_final, lambda sequence, _: not upcoming[sequence])
                if is_final:
                    break
                batch, values = batch.followed_by(tokens), None
        return list(results.values())

    @property
    def encoded_tiles(self):
        return sum(step.image.pixels is not None for step in self.steps if step.image)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for stage in self.stages:
            stage.close()
