"""Writes encoders.tar.xz: small random models that pool or see, from llama.cpp's converter, with transformers' results.

It needs what generate_families.py does, without llama-debug. Names of models redo only those.

PYTHONPATH=tests:tests/golden:LLAMA_CPP:LLAMA_CPP/gguf-py python tests/golden/generate_encoders.py [NAME...]
"""

import copy
import json
import re
import tempfile
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers
from conversion import get_model_class
from conversion.base import ModelBase, TextModel
from generate_families import random_values, write_archive
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import WordPiece
from tokenizers.pre_tokenizers import ByteLevel

from support.converted_families import CONFIGS, VOCABULARY
from support.encoder_models import ARCHIVE, GEMMA4_ROWS, POOLING, QUERY, TEXTS, VISION, WORDS, pictures

SPECIAL = ["<|im_start|>", "<|im_end|>", "<image>", "<fake_token_around_image>", "<start_of_image>", "<end_of_image>"]
SPECIAL += ["<image_soft_token>", "<|image>", "<image|>", "<|image|>", "<|vision_start|>", "<|vision_end|>"]
SPECIAL += ["<|image_pad|>", "<|video_pad|>", "<sound>"]
IDS = {text: 257 + at for at, text in enumerate(SPECIAL)}
START, END, YES, NO = VOCABULARY - 2, VOCABULARY - 1, ord("y"), ord("n")
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ANSWER_TOKENS = 6


def text_config(name, **changes):
    settings = {key: value for key, value in CONFIGS[name].items() if key != "class"}
    return settings | {"max_position_embeddings": 2048} | changes


SMALL = {"vocab_size": VOCABULARY, "hidden_size": 96, "intermediate_size": 128, "num_hidden_layers": 3}
SMALL |= {"num_attention_heads": 3, "max_position_embeddings": 256, "pad_token_id": 0}
DECODER = SMALL | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 2048}
DECODER |= {"bos_token_id": START, "eos_token_id": END}
GEMMA3 = DECODER | {"num_hidden_layers": 6, "sliding_window": 20, "query_pre_attn_scalar": 32}
M_ROPE = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [8, 4, 4], "mrope_interleaved": True}
# Heads of 24 values have to be padded, as SigLIP's of 72 do.
VIT = {"hidden_size": 72, "intermediate_size": 104, "num_hidden_layers": 2, "num_attention_heads": 3}
GEMMA_VIT = VIT | {"num_key_value_heads": 3, "head_dim": 24, "patch_size": 4, "position_embedding_size": 256}
QWEN_VIT = {"hidden_size": 72, "intermediate_size": 104, "depth": 3, "num_heads": 3, "patch_size": 4}
QWEN_VIT |= {"out_hidden_size": 96, "num_position_embeddings": 49, "deepstack_visual_indexes": [0, 2]}
GEMMA4_IDS = {"boi_token_id": IDS["<|image>"], "eoi_token_id": IDS["<image|>"], "image_token_id": IDS["<|image|>"]}
GEMMA4_IDS |= {"video_token_id": IDS["<|video_pad|>"], "audio_token_id": IDS["<sound>"]}
QWEN_IDS = {f"{name}_token_id": IDS[f"<|{name}|>"] for name in ("vision_start", "vision_end")}
QWEN_IDS |= {f"{name}_token_id": IDS[f"<|{name}_pad|>"] for name in ("image", "video")}
BIDIRECTIONAL = text_config("gemma4", use_bidirectional_attention="vision")
HYBRID = {key: value for key, value in text_config("qwen3next").items() if "expert" not in key and "moe" not in key}
MODELS = {
    "bert": ("BertModel", SMALL),
    "bert-first": ("BertModel", SMALL),
    "nomic-bert": ("NomicBertModel", SMALL),
    "gemma-embedding": ("Gemma3TextModel", GEMMA3 | {"use_bidirectional_attention": True}),
    "qwen3-embedding": ("Qwen3ForCausalLM", DECODER | {"tie_word_embeddings": True}),
    "qwen3-reranker": ("Qwen3ForCausalLM", DECODER),
    "idefics3": (
        "Idefics3ForConditionalGeneration",
        {"text_config": DECODER, "vision_config": VIT | {"image_size": 32, "patch_size": 4}}
        | {"image_token_id": IDS["<image>"], "pad_token_id": 0},
    ),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {"text_config": GEMMA3, "vision_config": VIT | {"image_size": 84, "patch_size": 7, "vision_use_head": False}}
        | {"mm_tokens_per_image": 36, "image_token_index": IDS["<image_soft_token>"]},
    ),
    "gemma4-small": (
        "Gemma4ForConditionalGeneration",
        {"text_config": text_config("gemma4-small"), **GEMMA4_IDS}
        | {"vision_config": GEMMA_VIT | {"hidden_size": 96, "head_dim": 32, "use_clipped_linears": True}},
    ),
    "gemma4": (
        "Gemma4ForConditionalGeneration",
        {"text_config": BIDIRECTIONAL, "vision_config": GEMMA_VIT | {"standardize": True}, **GEMMA4_IDS},
    ),
    "gemma4-unified": (
        "Gemma4UnifiedForConditionalGeneration",
        {"text_config": BIDIRECTIONAL, "audio_config": {"audio_embed_dim": 32}, **GEMMA4_IDS}
        | {"vision_config": {"patch_size": 4, "mm_embed_dim": 96, "mm_posemb_size": 80, "output_proj_dims": 96}},
    ),
    "qwen3vl": (
        "Qwen3VLForConditionalGeneration",
        {"text_config": DECODER | {"num_hidden_layers": 4, "rope_parameters": M_ROPE}, "vision_config": QWEN_VIT}
        | QWEN_IDS,
    ),
    "qwen3vlmoe": (
        "Qwen3VLMoeForConditionalGeneration",
        {"vision_config": QWEN_VIT | {"hidden_size": 96, "deepstack_visual_indexes": [1]}, **QWEN_IDS}
        | {
            "text_config": DECODER
            | {"rope_parameters": M_ROPE, "moe_intermediate_size": 32, "num_experts": 3, "num_experts_per_tok": 3}
        },
    ),
    "qwen35": (
        "Qwen3_5ForConditionalGeneration",
        {"vision_config": QWEN_VIT | {"deepstack_visual_indexes": []}, **QWEN_IDS}
        | {
            "text_config": HYBRID
            | {"rope_parameters": M_ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}}
        },
    ),
}


def tokens_of(text):
    """An ASCII character is its own number."""
    parts = re.split(f"({'|'.join(map(re.escape, SPECIAL))})", text)
    return [token for part in parts for token in ([IDS[part]] if part in IDS else part.encode())]


def vocabulary_writer(adds_start, adds_end, template):
    def write(converter):
        shifted = iter(sorted(letter for letter in ByteLevel.alphabet() if ord(letter) > 255))
        letters = [chr(byte) if chr(byte) in ByteLevel.alphabet() else next(shifted) for byte in range(256)]
        rest = [*SPECIAL, *(f"<{number}>" for number in range(VOCABULARY - 257 - len(SPECIAL)))]
        writer = converter.gguf_writer
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("gpt-2")
        writer.add_token_list([*letters, "@@", *rest])
        writer.add_token_types([gguf.TokenType.NORMAL] * 257 + [gguf.TokenType.CONTROL] * len(rest))
        writer.add_token_merges(["@ @"])
        writer.add_bos_token_id(START)
        writer.add_eos_token_id(END)
        writer.add_add_bos_token(adds_start)
        writer.add_add_eos_token(adds_end)
        if template:
            writer.add_chat_template(template)

    return write


def random_model(name):
    kind = getattr(transformers, MODELS[name][0])
    model = kind(kind.config_class(**copy.deepcopy(MODELS[name][1]), attn_implementation="eager")).eval()
    for key, tensor in model.state_dict().items():
        if key.endswith(("_min", "_max")):  # bounds that many values reach, and that differ
            tensor.fill_(random_values(key, (), 1) * (2 if key.endswith("max") else -1.5))
        elif tensor.is_floating_point():
            shape = (len(tensor), tensor[0].numel()) if tensor.dim() > 3 or "input_proj" in key else tensor.shape
            values = random_values(key.replace("patch_embed", "patch"), shape, 1)
            tensor.copy_(torch.from_numpy(values).reshape(tensor.shape))
    return model


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def pooled(name, model, folder):
    """Also writes what sentence-transformers keeps beside such a model."""
    if name == "qwen3-reranker":
        return {}
    start, mode = [START] * (name != "qwen3-embedding"), {"bert-first": "cls", "qwen3-embedding": "lasttoken"}.get(name)
    base = getattr(model, "model", model)
    hidden = [base(input_ids=torch.tensor([[*start, *tokens_of(text), END]])).last_hidden_state[0] for text in TEXTS]
    vectors = np.stack([{"cls": rows[0], "lasttoken": rows[-1]}.get(mode, rows.mean(0)) for rows in hidden])
    modules = [{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}]
    write_json(folder / "1_Pooling/config.json", {"pooling_mode": mode or "mean"})
    for path, shape in (("2_Dense", (160, 96)), ("3_Dense", (64, 160))) if name == "gemma-embedding" else ():
        weight = random_values(path, shape, 1).astype(np.float32)
        modules.append({"type": "sentence_transformers.models.Dense", "path": path})
        write_json(folder / path / "config.json", {"out_features": shape[0], "in_features": shape[1]})
        save_file({"linear.weight": weight}, folder / path / "model.safetensors")
        vectors = vectors @ weight.T
    write_json(folder / "modules.json", modules)
    return {"vectors": vectors}


def ranked(model, path):
    template = gguf.GGUFReader(path).get_field("tokenizer.chat_template.rerank").contents()
    prompts = (tokens_of(template.format(query=QUERY, document=text)) for text in TEXTS)
    logits = [model(input_ids=torch.tensor([tokens])).logits[0, -1, [YES, NO]] for tokens in prompts]
    return {"scores": torch.stack(logits).softmax(1)[:, 0].numpy()}


def preprocessed(name):
    """(the processor, the model's inputs, the text of each picture as that model's own processor writes it)"""
    images = pictures()
    if name == "idefics3":
        processor = transformers.Idefics3ImageProcessorPil(
            size={"longest_edge": 90}, max_image_size={"longest_edge": 32}
        )
        inputs, texts, rows = processor([images], return_tensors="pt", return_row_col_info=True), [], "<image>" * 16
        for down, across in zip(inputs.pop("rows")[0], inputs.pop("cols")[0], strict=True):
            tiles = [
                [f"<fake_token_around_image><row_{y + 1}_col_{x + 1}>{rows}" for x in range(across)]
                for y in range(down)
            ]
            lines = "".join("".join(line) + "\n" for line in tiles)
            texts.append(f"{lines}\n<fake_token_around_image><global-img>{rows}<fake_token_around_image>")
    elif name == "gemma3":
        processor = transformers.Gemma3ImageProcessorPil(size={"height": 84, "width": 84}, image_seq_length=36)
        inputs = {"pixel_values": processor([images], return_tensors="pt")["pixel_values"]}
        texts = [f"\n\n<start_of_image>{'<image_soft_token>' * 36}<end_of_image>\n\n"] * 2
    elif name.startswith("gemma4"):
        # The unified model's own processor needs torchvision. It gives the same as this one does with larger patches.
        sizes = {"patch_size": 12, "pooling_kernel_size": 1} if "unified" in name else {"patch_size": 4}
        processor = transformers.Gemma4ImageProcessorPil(max_soft_tokens=GEMMA4_ROWS, **sizes)
        inputs = processor(images, return_tensors="pt")
        texts = [f"<|image>{'<|image|>' * int(rows)}<image|>" for rows in inputs.pop("num_soft_tokens_per_image")]
    else:
        limits, half = {"shortest_edge": 64 * 64, "longest_edge": 2048 * 64}, [0.5] * 3
        processor = transformers.Qwen2VLImageProcessorPil(patch_size=4, size=limits, image_mean=half, image_std=half)
        inputs = processor(images, return_tensors="pt")
        texts = [
            f"<|vision_start|>{'<|image_pad|>' * int(grid.prod() // 4)}<|vision_end|>"
            for grid in inputs["image_grid_thw"]
        ]
    return processor, dict(inputs), texts


def answered(name, model, folder):
    processor, inputs, texts = preprocessed(name)
    processor.save_pretrained(folder)
    content = f"{WORDS[0]}{texts[0]}{WORDS[1]}{texts[1]}{WORDS[2]}"
    prompt = tokens_of(f"<|im_start|>user\n{content}<|im_end|>\n<|im_start|>assistant\n")
    tokens, logits = list(prompt), []
    for _ in range(ANSWER_TOKENS):
        ids = torch.tensor([tokens])
        key = {"idefics3": None, "gemma3": "token_type_ids"}.get(name, "mm_token_type_ids")
        types = {key: (ids == model.config.image_token_id).long()} if key else {}
        if name == "gemma4-unified":  # left to itself, `forward` lets the global layers see ahead too
            given = {"inputs_embeds": torch.zeros(1, len(tokens), 1), "position_ids": torch.arange(len(tokens))[None]}
            types["attention_mask"] = model.create_masks_for_generate(
                config=model.config, attention_mask=None, cache=None, **given, **types
            )
        logits.append(model(input_ids=ids, use_cache=False, **inputs, **types).logits[0, -1].numpy())
        tokens.append(int(logits[-1][:257].argmax()))
    return {"prompt": prompt, "answer": tokens[len(prompt) :], "logits": np.stack(logits)}


def as_published(name, folder):
    """Where transformers saves another layout than the model's makers did."""
    config, path = json.loads((folder / "config.json").read_text()), folder / "model.safetensors"
    if name == "nomic-bert":
        config |= {"n_positions": 8192, "activation_function": "swiglu", "causal": False, "prenorm": False}
        config |= dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "rotary_emb_interleaved"), False)
        config |= {"rotary_emb_fraction": 1.0, "rotary_emb_scale_base": None}
    if name == "gemma-embedding":
        config["sliding_window"] = GEMMA3["sliding_window"]
    if name == "gemma3":
        save_file({k.replace("tower.", "tower.vision_model."): v for k, v in load_file(path).items()}, path)
    if name == "qwen3vlmoe":
        tensors = load_file(path)
        if next(values for key, values in tensors.items() if key.endswith("experts.down_proj")).shape[1] == 96:
            save_file({k: v.swapaxes(1, 2).copy() if ".experts." in k else v for k, v in tensors.items()}, path)
    write_json(folder / "config.json", config)
    words = {{YES: "yes", NO: "no"}.get(token, str(token)): token for token in range(VOCABULARY)}
    transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(WordPiece(words, unk_token="0"))).save_pretrained(
        folder
    )


def write_model(name, out):
    model, path = random_model(name), out / f"{name}.gguf"
    with tempfile.TemporaryDirectory() as scratch:
        model.save_pretrained(folder := Path(scratch, name))
        results = (answered if name in VISION else pooled)(name, model, folder)
        as_published(name, folder)
        options = {"eager": True, "model_name": name, "sentence_transformers_dense_modules": True}
        kind = get_model_class("VLlama3ForCausalLM" if name == "idefics3" else MODELS[name][0])
        is_framed = name in POOLING and name != "qwen3-reranker"
        vocabulary = vocabulary_writer(is_framed and "qwen" not in name, is_framed, TEMPLATE * (name in VISION))
        kind.set_vocab = TextModel._set_vocab_gpt2 = vocabulary
        kind.no_mtp = True
        kind(folder, gguf.LlamaFileType.ALL_F32, path, hparams=ModelBase.load_hparams(folder, False), **options).write()
        if name in VISION:
            kind = get_model_class(MODELS[name][0], mmproj=True)
            kind(folder, gguf.LlamaFileType.ALL_F32, out / f"mmproj-{name}.gguf", **options).write()
    np.savez_compressed(out / f"{name}.npz", **(results or ranked(model, path)))


if __name__ == "__main__":
    write_archive(ARCHIVE, write_model, [*POOLING, *VISION])
