"""Names a tensor by its content."""

import xxhash

from .graph.tensors import Tensor, TensorSource


def tensor_digest(source: TensorSource, tensor: Tensor) -> str:
    digest = xxhash.xxh3_128()
    for _, piece in source.read_rows(tensor):
        digest.update(piece.data)
    return digest.hexdigest()
