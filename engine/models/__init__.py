"""Model families, looked up by the file's `general.architecture`."""

from ..errors import ModelError
from ..features import Features
from ..graph.tensors import Header
from .bert import Bert, NomicBert
from .bitnet import BitNet, BitNet158
from .deepseek2 import DeepSeek2
from .deepseek4 import DeepSeek4
from .family import Family
from .gemma3 import Gemma3, GemmaEmbedding
from .gemma4 import Gemma4
from .glm4moe import Glm4Moe
from .glm5_next import Glm5Next
from .glm_dsa import GlmDsa
from .gpt_oss import GptOss
from .llama import Llama
from .minimax import MiniMaxM2
from .mistral3 import Mistral3
from .muse_glimmer import MuseGlimmer
from .nemotron_h import NemotronH
from .ollama_keys import is_embedding_gemma, with_usual_keys
from .phi3 import Phi3
from .qwen import Qwen2, Qwen3, Qwen3Vl
from .qwen4exp import Qwen4Exp
from .qwen35 import Qwen3Next, Qwen35

FAMILIES: dict[str, type[Family]] = {
    "llama": Llama,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3moe": Qwen3,
    "qwen3vl": Qwen3Vl,
    "qwen3vlmoe": Qwen3Vl,
    "qwen35": Qwen35,
    "qwen35moe": Qwen35,
    "qwen3next": Qwen3Next,
    "qwen4exp": Qwen4Exp,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "gpt-oss": GptOss,
    "gptoss": GptOss,  # as Ollama names it
    "deepseek2": DeepSeek2,
    "glm4moelite": DeepSeek2,  # as Ollama names GLM-4.7-Flash
    "deepseek4": DeepSeek4,
    "glm4moe": Glm4Moe,
    "glm-dsa": GlmDsa,
    "glm5-next": Glm5Next,
    "minimax-m2": MiniMaxM2,
    "mistral3": Mistral3,
    "phi3": Phi3,
    "muse-glimmer": MuseGlimmer,
    "nemotron_h": NemotronH,
    "nemotron_h_moe": NemotronH,
    "nemotron_h_omni": NemotronH,  # Ollama's, of which only the text model runs
    "bitnet": BitNet,
    "bitnet-b1.58": BitNet158,
    "bitnet-25": BitNet158,
    "bert": Bert,
    "nomic-bert": NomicBert,
    "gemma-embedding": GemmaEmbedding,
}


def load_family(header: Header, features: Features | None = None) -> Family:
    """Checks every tensor that the model needs, so that no kernel meets a shape it was not told of."""
    architecture = header.value("general.architecture", str)
    if architecture not in FAMILIES:
        raise ModelError(f"the architecture {architecture!r} is not supported: use one of {', '.join(FAMILIES)}")
    kind = GemmaEmbedding if is_embedding_gemma(header) else FAMILIES[architecture]
    family = kind(with_usual_keys(header), features or Features())
    family.require_neutral(family.neutral_keys())
    used = {tensor.name for tensor in family.program(range(family.layers)).tensors}
    # A tensor that no op reads would mean a variant of the family, and silently wrong answers.
    if unused := sorted(name for name in set(header.tensors) - used if not family.skips(name)):
        raise ModelError(
            f"the model has a tensor, {unused[0]!r}, that Layerline's {architecture} does not know: use another model"
        )
    return family
