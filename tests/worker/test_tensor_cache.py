import errno
import os

import pytest
import xxhash
from layerline.engine.errors import ModelError
from layerline.engine.graph.formats import F32
from layerline.engine.graph.tensors import Tensor
from layerline.worker.weights.cache import TensorCache

SIZE = 4000


class Source:
    def __init__(self, *names):
        self.content = {Tensor(name, F32, (100, 10)): name.encode() * SIZE for name in names}
        self.digests = {tensor: xxhash.xxh3_128_hexdigest(data) for tensor, data in self.content.items()}
        self.sent = 0

    def fetch(self, tensor, offset, total):
        self.sent += SIZE - offset
        yield self.content[tensor][offset:]

    def fill(self, cache, fetch=None, model="m"):
        files = cache.fill(model, self.digests, fetch or self.fetch)
        for tensor, data in self.content.items():
            assert b"".join(rows.tobytes() for _, rows in files.read_rows(tensor)) == data
        return self.sent


def test_only_what_is_new_or_damaged_is_fetched(tmp_path):
    cache = TensorCache(tmp_path)
    assert [Source(*names).fill(cache) for names in ("ab", "ab", "bc")] == [2 * SIZE, 0, SIZE]
    source = Source("a")
    (cache.folder / next(iter(source.digests.values()))).write_bytes(b"x" * SIZE)
    assert source.fill(cache) == SIZE


@pytest.mark.parametrize(("received", "sent_after"), [(b"a" * 1500, SIZE - 1500), (b"x" * 1500, 2 * SIZE - 1500)])
def test_an_interrupted_transfer_resumes_unless_its_start_was_damaged(tmp_path, received, sent_after):
    def interrupted(tensor, offset, total):
        yield received
        raise ModelError("cut off")

    with pytest.raises(ModelError, match="cut off"):
        Source("a").fill(TensorCache(tmp_path), interrupted)
    assert Source("a").fill(TensorCache(tmp_path)) == sent_after


def test_bytes_that_keep_arriving_wrong_are_never_used(tmp_path):
    with pytest.raises(ModelError, match="arrived damaged"):
        Source("a").fill(TensorCache(tmp_path), lambda *_: [b"x" * SIZE])


def test_the_least_recently_used_make_room_within_the_cap(tmp_path):
    cache = TensorCache(tmp_path, cap=3 * SIZE)
    for age, name in enumerate("abc"):
        (source := Source(name)).fill(cache, model=name)
        os.utime(cache.folder / next(iter(source.digests.values())), (age, age))
    Source("a").fill(cache, model="a")
    Source("d").fill(cache, model="d")
    assert [(usage.model, usage.bytes) for usage in cache.usage()] == [("a", SIZE), ("c", SIZE), ("d", SIZE)]
    with pytest.raises(ModelError, match="raise --cache-size"):
        Source(*"abcd").fill(cache)


def test_a_full_disk_is_a_clear_error(tmp_path):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(ModelError, match=r"No space left on device.*--cache-dir"):
        Source("a").fill(TensorCache(tmp_path), full)
