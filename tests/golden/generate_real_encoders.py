"""Writes real_encoders.npz: what transformers makes of the real MiniLM models and SmolVLM. It needs torch and Pillow.

PYTHONPATH=tests python tests/golden/generate_real_encoders.py
"""

import numpy as np
import torch
import transformers

from support.encoder_models import CROSS_ENCODER, EMBEDDER, REAL_RESULTS, SEARCH, SENTENCES, SMOLVLM, drawings


def embeddings():
    tokenizer, model = (kind.from_pretrained(EMBEDDER) for kind in (transformers.AutoTokenizer, transformers.AutoModel))
    return [model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0).numpy() for text in SENTENCES]


def scores():
    tokenizer = transformers.AutoTokenizer.from_pretrained(CROSS_ENCODER)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(CROSS_ENCODER)
    return [model(**tokenizer([SEARCH], [text], return_tensors="pt")).logits.item() for text in SENTENCES]


def answers():
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    for number, (picture, question) in enumerate(drawings()):
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=text, images=[picture], return_tensors="pt")
        prompt = inputs["input_ids"][0]
        answer = model.generate(**inputs, do_sample=False, max_new_tokens=24)[0, len(prompt) :]
        print(processor.decode(answer))
        yield from {f"prompt{number}": prompt.numpy(), f"answer{number}": answer.numpy()}.items()


if __name__ == "__main__":
    with torch.no_grad():
        np.savez_compressed(REAL_RESULTS, embeddings=embeddings(), scores=scores(), **dict(answers()))
