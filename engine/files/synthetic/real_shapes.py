"""The shapes of real models, by the names that `synthetic:` takes."""

from dataclasses import replace

from ...graph.formats import MXFP4
from .family_shapes import (
    Gemma4Shapes,
    GlmShapes,
    GptOssShapes,
    LatentShapes,
    MiniMaxShapes,
    MuseShapes,
    NemotronShapes,
    PhiShapes,
)
from .shapes import Shapes
from .sparse_shapes import DeepSeek4Shapes, Glm5NextShapes, GlmDsaShapes, Qwen4ExpShapes

_GPT_OSS = GptOssShapes(
    "gpt-oss", 24, 2880, 64, 8, 64, 2880, 201088, 131072, 1.5e5, (32, 4), window=128, expert_format=MXFP4
)

# fmt: off
REAL_SHAPES = {
    "smollm2-360m": Shapes("llama", 32, 960, 15, 5, 64, 2560, 49152, 8192, 1e5),
    "tinyllama": Shapes("llama", 22, 2048, 32, 4, 64, 5632, 32000, 2048, 1e4),
    "llama-8b": Shapes("llama", 32, 4096, 32, 8, 128, 14336, 128256, 131072, 5e5),
    "llama-70b": Shapes("llama", 80, 8192, 64, 8, 128, 28672, 128256, 131072, 5e5),
    "gemma3-27b": Shapes("gemma3", 62, 5376, 32, 16, 128, 21504, 262144, 131072, window=1024),
    "qwen3-0.6b": Shapes("qwen3", 28, 1024, 16, 8, 128, 3072, 151936),
    "qwen3-8b": Shapes("qwen3", 36, 4096, 32, 8, 128, 12288, 151936),
    "qwen3-30b-a3b": Shapes("qwen3moe", 48, 2048, 32, 4, 128, 768, 151936, experts=(128, 8)),
    "qwen3.5-0.8b": Shapes("qwen35", 24, 1024, 8, 2, 256, 3584, 248320, 262144, 1e7, delta_net=(16, 16, 128)),
    "qwen3.5-9b": Shapes("qwen35", 32, 4096, 16, 4, 256, 12288, 248320, 262144, 1e7, delta_net=(16, 32, 128)),
    "qwen3.5-35b-a3b": Shapes("qwen35moe", 40, 2048, 16, 2, 256, 512, 248320, 262144, 1e7, (256, 8), (16, 32, 128)),
    "qwen3-next-80b": Shapes("qwen3next", 48, 2048, 16, 2, 256, 512, 151936, 262144, 1e7, (512, 10), (16, 32, 128)),
    "gpt-oss-20b": _GPT_OSS,
    "gpt-oss-120b": replace(_GPT_OSS, layers=36, experts=(128, 4)),
    "gemma4-26b-a4b": Gemma4Shapes(
        "gemma4", 30, 2816, 16, 8, 256, 704, 262144, 262144, 1e6, (128, 8),
        window=1024, dense_width=2112, global_kv_heads=2,
    ),
    "glm-4.7-flash": LatentShapes(
        "deepseek2", 47, 2048, 20, 1, 256, 1536, 154880, 202752, 1e6, (64, 4), dense_width=10240, query_rank=768
    ),
    "glm-4.5-air": GlmShapes("glm4moe", 46, 4096, 96, 8, 128, 1408, 151552, 131072, 1e6, (128, 8), dense_width=10944),
    "minimax-m2": MiniMaxShapes("minimax-m2", 62, 3072, 48, 8, 128, 1536, 200064, 196608, 5e6, (256, 8)),
    "devstral-24b": Shapes("mistral3", 40, 5120, 32, 8, 128, 32768, 131072, 262144, 1e8),
    "phi-4": PhiShapes("phi3", 40, 5120, 40, 10, 128, 17920, 100352, 16384, 2.5e5),
    "muse-glimmer-30b": MuseShapes("muse-glimmer", 52, 6656, 32, 2, 128, 19968, 202048, 131072, 5e5, window=2048),
    "nemotron-3-nano": NemotronShapes(
        "nemotron_h_moe", 52, 2688, 32, 2, 128, 1856, 131072, 262144, 1e4, (128, 6),
        blocks="MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME", mamba=(8, 64, 128, 64),
    ),
    "qwen3.8-flash-next": Qwen4ExpShapes(
        "qwen4exp", 48, 2560, 24, 2, 256, 640, 248320, 262144, 1e7, (512, 10), (16, 48, 128),
        rank=320, ngram_rows=20_000_003,
    ),
    "glm-5": GlmDsaShapes(
        "glm-dsa", 78, 6144, 64, 1, 256, 2048, 154880, 202752, 1e6, (256, 8),
        dense_width=12288, dense_layers=3, query_rank=2048,
    ),
    "glm-5.3-flash": Glm5NextShapes(
        "glm5-next", 45, 4096, 64, 1, 256, 2048, 154880, 1048576, 1e4, (288, 8),
        dense_width=12288, dense_layers=3, query_rank=1536, turned=0,
    ),
    "deepseek-v4-flash": DeepSeek4Shapes(
        "deepseek4", 43, 4096, 64, 1, 512, 2048, 129280, 1048576, 1e4, (256, 6),
        window=128, expert_format=MXFP4, rank=1024,
    ),
}
# fmt: on
REAL_SHAPES |= {f"{name}-mtp": replace(REAL_SHAPES[name], draft_blocks=1) for name in ("qwen3.5-0.8b", "qwen3.5-9b")}
