"""Copies of a model with other metadata or tensors."""

from layerline.engine.files.gguf.file import GgufFile
from layerline.engine.files.gguf.writing import write_gguf
from layerline.engine.graph.formats import F32
from layerline.engine.graph.tensors import Tensor, read_floats


def write_changed(model, path, changes):
    """A key that is changed to None is left out."""
    file = GgufFile(model)
    metadata = {key: file.encoded_value(key) for key in file.header.metadata}
    metadata |= {"general.architecture": file.header.metadata["general.architecture"], **changes}
    metadata = {key: value for key, value in metadata.items() if value is not None}
    tensors = list(file.header.tensors.values())
    write_gguf(path, metadata, tensors, lambda tensor: (piece for _, piece in file.read_rows(tensor)))
    return path


def rewritten(path, out, change):
    """`change` edits (metadata, F32 arrays by name)."""
    file = GgufFile(path)
    metadata = {key: file.encoded_value(key) for key in file.header.metadata}
    metadata["general.architecture"] = file.header.metadata["general.architecture"]
    arrays = {
        name: read_floats(file, tensor).reshape(tensor.shape[::-1]) for name, tensor in file.header.tensors.items()
    }
    change(metadata, arrays)
    tensors = [Tensor(name, F32, values.shape[::-1]) for name, values in arrays.items()]
    write_gguf(out, metadata, tensors, lambda tensor: [arrays[tensor.name]])
    return out
