"""Whose text a draft head's cache holds.

The head does not follow every step, so a sequence's pages may hold keys that an earlier user of those pages left.
That only costs acceptance. But if they are another tenant's, the timing would depend on that one's text.
"""

import numpy as np

from ...engine.graph.batch import Limits
from ...engine.kv_cache.pages import PAGE_TOKENS, CacheGroup
from ...engine.scheduling.sequence import ScheduledStep, Sequence

_BLANK, _MIXED = 0, -1


class HeadCache:
    def __init__(self, limits: Limits, groups: set[CacheGroup]) -> None:
        """`groups` are those of the head's caches."""
        self._tenants: dict[str, int] = {}  # numbered from 1
        self._owners = {  # [page, token]
            group: np.zeros((sum(limits.pool_size(group)), PAGE_TOKENS), np.int32)
            for group in set(map(limits.group_for, groups))
        }

    def apply(self, step: ScheduledStep) -> list[Sequence]:
        """Notes what the step writes. Returns its members for which the head would read another tenant's keys."""
        for group, source, target in step.copies:
            if group in self._owners:
                self._owners[group][target] = self._owners[group][source]
        exposed = []
        for sequence, chunk in zip(step.members, step.chunks, strict=True) if step.head_drafts else ():
            own = self._tenants.setdefault(sequence.tenant, len(self._tenants) + 1)
            end = chunk.position + len(chunk.tokens)
            for group, owners in self._owners.items():
                lease = sequence.window_lease if group == CacheGroup.WINDOW else sequence.lease
                pages = np.array(chunk.window_pages if group == CacheGroup.WINDOW else chunk.pages)
                rows = np.arange(chunk.position, end + step.head_drafts - 1)
                places = pages[rows // PAGE_TOKENS], rows % PAGE_TOKENS
                is_sure = (rows < end) | (owners[places] == own) | (owners[places] == _BLANK)  # drafting may stop early
                owners[places] = np.where(is_sure, own, _MIXED)
                if len(self._tenants) > 1:
                    seen = owners[pages[lease.first :]].ravel()[: max(0, end - lease.first * PAGE_TOKENS)]
                    exposed += [] if ((seen == own) | (seen == _BLANK)).all() else [sequence]
        return exposed
