"""What model lists say of a model."""

import math
from collections import Counter
from dataclasses import dataclass

from gguf import LlamaFileType

from ..serving.deployment import Deployment


@dataclass(frozen=True)
class ModelFacts:
    context: int  # that a request can use now
    trained_context: int
    parameters: int
    size: int  # in bytes
    quant: str
    dimensions: int  # of an embedding, or 0

    @classmethod
    def of(cls, deployment: Deployment) -> "ModelFacts":
        header, sizes = deployment.model.file.header, Counter[str]()
        for tensor in header.tensors.values():
            sizes[tensor.format.name] += tensor.nbytes
        mixes = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType}
        quant = mixes.get(header.value("general.file_type", int, -1)) or sizes.most_common(1)[0][0]
        parameters = sum(math.prod(tensor.shape) for tensor in header.tensors.values())
        trained = deployment.model.family.trained_context
        dimensions = deployment.model.family.result.width if "embedding" in deployment.model.capabilities else 0
        return cls(deployment.context, trained, parameters, sizes.total(), quant, dimensions)
