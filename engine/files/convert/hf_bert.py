"""A BERT folder as GGUF keys and tensors: an embedding model with its pooling, or a cross-encoder."""

from pathlib import PurePosixPath
from typing import Any

from gguf import PoolingType
from pydantic import BaseModel, RootModel

from ...errors import ModelError
from ...text.vocabulary import KEY
from .hf_config import BertConfig, parse_json
from .hf_folder import Folder
from .hf_keys import Keys, require
from .hf_tensors import Listing, Recipe, affine, check_depth, listed_recipes

_MODULES = "modules.json"
_POOLINGS = {  # by the names that two generations of sentence-transformers give them
    "mean": PoolingType.MEAN,
    "mean_tokens": PoolingType.MEAN,
    "cls": PoolingType.CLS,
    "cls_token": PoolingType.CLS,
    "lasttoken": PoolingType.LAST,
}
_UNUSED = ("embeddings.position_ids", "pooler.", "cls.")  # the last are the heads of pretraining


class _Module(BaseModel):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]


def pooling_files(folder: Folder) -> list[str]:
    """Where a sentence-transformers model says how it pools."""
    paths = [PurePosixPath(module.path, "config.json") for module in _modules(folder) if module.kind == "Pooling"]
    if any(path.is_absolute() or ".." in path.parts or not str(path).isprintable() for path in paths):
        raise ModelError(f"{folder.path / _MODULES} names a file outside the model: correct it, or download it again")
    return list(map(str, paths))


def bert_keys(config: BertConfig, folder: Folder) -> Keys:
    require(config.hidden_act == "gelu", f"the activation {config.hidden_act!r}")
    require(config.position_embedding_type == "absolute", f"position_embedding_type = {config.position_embedding_type}")
    require(not config.is_decoder, "BERT with is_decoder")
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.layer_norm_epsilon": config.layer_norm_eps,
        "attention.causal": False,
        "pooling_type": int(_pooling(config, folder)),
    }
    if _ranks(config, folder):
        keys["classifier.output_labels"] = [config.id2label.get("0") or "LABEL_0"]
    return {f"bert.{key}": keys[key] for key in keys} | {KEY + "token_type_count": config.type_vocab_size}


def bert_recipes(config: BertConfig, folder: Folder) -> dict[str, Recipe]:
    check_depth(config.num_hidden_layers, folder.shapes)
    width, inner = config.hidden_size, config.intermediate_size
    listing: Listing = {
        "token_embd.weight": ("embeddings.word_embeddings.weight", (config.vocab_size, width)),
        "position_embd.weight": ("embeddings.position_embeddings.weight", (config.max_position_embeddings, width)),
        "token_types.weight": ("embeddings.token_type_embeddings.weight", (config.type_vocab_size, width)),
        **affine("token_embd_norm", "embeddings.LayerNorm", width),
    }
    layer = {
        "attn_q": ("attention.self.query", width, width),
        "attn_k": ("attention.self.key", width, width),
        "attn_v": ("attention.self.value", width, width),
        "attn_output": ("attention.output.dense", width, width),
        "attn_output_norm": ("attention.output.LayerNorm", width),
        "ffn_up": ("intermediate.dense", inner, width),
        "ffn_down": ("output.dense", width, inner),
        "layer_output_norm": ("output.LayerNorm", width),
    }
    for index in range(config.num_hidden_layers):
        for role, (origin, *shape) in layer.items():
            listing |= affine(f"blk.{index}.{role}", f"encoder.layer.{index}.{origin}", *shape)
    if _ranks(config, folder):
        listing |= affine("cls", "pooler.dense", width, width) | affine("cls.output", "classifier", 1, width)
    wanted = {origin for origin, _ in listing.values()}
    names = {_usual_name(name): name for name in folder.shapes}
    kept = {usual: name for usual, name in names.items() if usual in wanted or not usual.startswith(_UNUSED)}
    return listed_recipes(listing, folder.shapes, kept)


def _usual_name(name: str) -> str:
    """Models with a head have a prefix, and the oldest call a norm's tensors gamma and beta."""
    return name.removeprefix("bert.").replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


def _ranks(config: BertConfig, folder: Folder) -> bool:
    if (shape := folder.shapes.get("classifier.weight")) is None:
        return False
    other = next((name for name in config.architectures or () if name != "BertForSequenceClassification"), None)
    require(other is None, f"the head of {other}")
    if shape[:1] != (1,):
        raise ModelError(f"{folder.path} is a classifier with several labels: use a cross-encoder that gives one score")
    return True


def _modules(folder: Folder) -> list[_Module]:
    text = folder.read(_MODULES)
    return [] if text is None else parse_json(RootModel[list[_Module]], text, str(folder.path / _MODULES)).root


def _pooling(config: BertConfig, folder: Folder) -> PoolingType:
    for module in _modules(folder):
        require(module.kind in ("Transformer", "Pooling", "Normalize"), f"the {module.kind} module in {_MODULES}")
    if _ranks(config, folder):
        return PoolingType.RANK
    if not (files := pooling_files(folder)):
        return PoolingType.MEAN  # what sentence-transformers gives a plain BERT
    if folder.read(files[0]) is None:
        raise ModelError(f"{folder.path} lacks {files[0]}, which says how it pools: download it again")
    settings = folder.settings(RootModel[dict[str, Any]], files[0]).root
    flagged = [
        key.removeprefix("pooling_mode_") for key in settings if key.startswith("pooling_mode_") and settings[key]
    ]
    named = settings.get("pooling_mode") or flagged or "mean"
    mode = " and ".join(map(str, named)) if isinstance(named, list) else str(named)
    if mode not in _POOLINGS:
        raise ModelError(f"pooling by {mode!r} is not supported: use a model that pools by mean, first or last token")
    return _POOLINGS[mode]
