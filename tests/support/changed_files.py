"""Copies of a model with other metadata."""

from layerline.engine.files.gguf.file import GgufFile
from layerline.engine.files.gguf.writing import write_gguf


def write_changed(model, path, changes):
    """A key that is changed to None is left out."""
    file = GgufFile(model)
    metadata = {key: file.encoded_value(key) for key in file.header.metadata}
    metadata |= {"general.architecture": file.header.metadata["general.architecture"], **changes}
    metadata = {key: value for key, value in metadata.items() if value is not None}
    tensors = list(file.header.tensors.values())
    write_gguf(path, metadata, tensors, lambda tensor: (piece for _, piece in file.read_rows(tensor)))
    return path
