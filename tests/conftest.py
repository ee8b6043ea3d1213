import pytest
from layerline.engine.files.synthetic import Shapes, write_synthetic
from layerline.engine.formats import Q8_0

TINY = Shapes(
    "qwen3", layers=6, width=96, heads=4, kv_heads=2, head_size=32, ffn_width=160, vocabulary=1100, context=2048
)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A random-weight Q8_0 model that runs in microseconds."""
    path = tmp_path_factory.mktemp("models") / "tiny.gguf"
    write_synthetic(path, TINY, Q8_0)
    return path
