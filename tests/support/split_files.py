"""Split GGUF files, written by the gguf package."""

import gguf


def write_parts(source, folder, tensors_per_part=25):
    """Returns their paths. The first holds only metadata."""
    reader = gguf.GGUFReader(source)
    architecture = reader.fields["general.architecture"].contents()
    folder.mkdir(exist_ok=True)
    writer = gguf.GGUFWriter(
        folder / "tiny.gguf", architecture, split_max_tensors=tensors_per_part, small_first_shard=True
    )
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(folder.glob("tiny-*.gguf"))
