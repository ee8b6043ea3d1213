"""Split GGUF files: `NAME-00001-of-00003.gguf` and so on. Each is a whole GGUF file; the first has the metadata."""

import re
from collections.abc import Mapping

from ...errors import ModelError
from ...graph.tensors import Header, Tensor

_SUFFIX = re.compile(r"(?:-(?P<number>\d{5})-of-(?P<count>\d{5}))?(?P<extension>\.gguf)\Z", re.IGNORECASE | re.ASCII)
SPLIT_KEYS = ("split.no", "split.count", "split.tensors.count")


def common_stem(name: str) -> str:
    """A file's name without its part number and extension."""
    return _SUFFIX.sub("", name)


def named_parts(name: str) -> list[str]:
    """All the parts of a model, going by the name of one of them."""
    suffix = _SUFFIX.search(name)
    if not suffix or not (count := int(suffix["count"] or 0)):
        return [name]
    return [f"{common_stem(name)}-{number:05}-of-{count:05}{suffix['extension']}" for number in range(1, count + 1)]


def part_names(name: str, header: Header) -> list[str]:
    """All the parts, in order, of the model that the file `name` with this header belongs to."""
    count = header.value("split.count", int, 0)  # a merged file may keep the key, as 0
    if count <= 1:
        return [name]
    suffix = _SUFFIX.search(name)
    if not suffix or not suffix["count"] or not 1 <= int(suffix["number"]) <= int(suffix["count"]) == count:
        raise ModelError(
            f"{name} is one of {count} parts, but is not named so: name them NAME-00001-of-{count:05}.gguf and so on"
        )
    return named_parts(name)


def joined_header(parts: Mapping[str, Header]) -> Header:
    """`parts` are in order, by name."""
    first_name, first = next(iter(parts.items()))
    if len(parts) == 1:
        return first
    tensors: dict[str, Tensor] = {}
    tensor_count = first.value("split.tensors.count", int)
    for index, (name, part) in enumerate(parts.items()):
        claims = [part.value(key, int, -1) for key in SPLIT_KEYS]
        if claims != [index, len(parts), tensor_count] or tensors.keys() & part.tensors.keys():
            raise ModelError(f"{name} is not part {index + 1} of this model: download or split all the parts again")
        tensors.update(part.tensors)
    if len(tensors) != tensor_count:
        raise ModelError(
            f"the parts of {common_stem(first_name)} hold {len(tensors)} tensors, not {tensor_count}: "
            "download or split all the parts again"
        )
    return Header({key: value for key, value in first.metadata.items() if key not in SPLIT_KEYS}, tensors)
