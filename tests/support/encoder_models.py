"""Small random models that pool or see, and their inputs. golden/generate_encoders.py makes their files."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

ARCHIVE = Path(__file__).parents[1] / "golden" / "encoders.tar.xz"
POOLING = "bert", "bert-first", "nomic-bert", "gemma-embedding", "qwen3-embedding", "qwen3-reranker"
VISION = "idefics3", "gemma3", "gemma4-small", "gemma4", "gemma4-unified", "qwen3vl", "qwen3vlmoe", "qwen35"
GEMMA4_ROWS = 70
TEXTS = ["a", "Pack my box with five dozen liquor jugs, then quiz 27 waltzing nymphs! " * 3, "Hello, world", "x" * 31]
QUERY = "Who packs?"
WORDS = "Look: ", " and ", " How do they differ?"  # around the two pictures


def png(picture):
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def pictures():
    """Noise shows any patch that is out of place."""
    random = np.random.default_rng(0)
    return [Image.fromarray(random.integers(256, size=(*size, 3), dtype=np.uint8)) for size in ((70, 100), (53, 30))]


def question(*images):
    parts = [{"type": "text", "text": WORDS[0]}]
    for picture, words in zip(images or pictures(), WORDS[1:], strict=False):
        parts += {"type": "image", "data": png(picture)}, {"type": "text", "text": words}
    return [{"role": "user", "content": parts}]


def drawings():
    """For a real model, with what it is asked. Rectangles and ellipses have the same pixels in every Pillow."""
    circle, squares = Image.new("RGB", (640, 160), "white"), Image.new("RGB", (120, 500), "yellow")
    ImageDraw.Draw(circle).ellipse((250, 10, 390, 150), "red")
    for top in 40, 200, 360:
        ImageDraw.Draw(squares).rectangle((15, top, 105, top + 90), "blue")
    return [(circle, "What is in this picture?"), (squares, "Can you describe this image?")]


EMBEDDER, CROSS_ENCODER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
REAL_RESULTS = ARCHIVE.with_name("real_encoders.npz")
SENTENCES = [
    "Crème BRÛLÉE à Zürich, señor: a naïve façade.",
    "東京は日本の首都です。北京是中国的首都。서울",
    "MixedCase iPhones & McDonald's (2024)... ½ ΑΘΉΝΑ 😀",
    "",
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "Berlin is well known for its museums.",
    "The river winds through the valley, and the mill stands beside it. " * 30,
]
SEARCH = "How many people live in Berlin?"
