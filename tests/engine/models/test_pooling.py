"""Embedding models and rerankers: small random ones from llama.cpp's converter, and two with real weights."""

import numpy as np
import pytest
from layerline.engine import Features, LayerlineError, Model, prepare_pooling
from layerline.engine.errors import PromptTooLongError, RequestError
from layerline.engine.loaded_model import LoadedModel
from layerline.engine.prepare_pooling import prepare_texts
from layerline.engine.requests.embedding import EmbedRequest, RerankRequest

from support.changed_files import rewritten
from support.encoder_models import CROSS_ENCODER, EMBEDDER, POOLING, QUERY, REAL_RESULTS, SEARCH, SENTENCES, TEXTS
from support.family_checks import tolerance_of
from support.numbers import CUDA, NATIVE_BACKENDS, VULKAN, squared_error
from support.scheduled import Scheduled


def pooled(model, request, *settings):
    texts = prepare_texts(model, request, model.family.trained_context)
    with Scheduled(model, *settings) as running:
        rows = running.run(list(map(texts.new_sequence, range(len(texts.own)))))
    return texts.answer(np.concatenate(rows)).values, running.steps


@pytest.mark.parametrize("backend_name", ["reference", *NATIVE_BACKENDS])
@pytest.mark.parametrize("name", POOLING)
def test_pooled_rows_match_transformers_unsplit_and_split(encoders, name, backend_name):
    model, ((kind, expected),) = LoadedModel(encoders / f"{name}.gguf"), np.load(encoders / f"{name}.npz").items()
    request = RerankRequest(QUERY, TEXTS) if kind == "scores" else EmbedRequest(TEXTS, normalize=False)
    for cuts in (), (1, 2):
        actual, _ = pooled(model, request, backend_name, cuts)
        assert max(map(squared_error, actual[:, None], expected[:, None])) < tolerance_of(backend_name), cuts


def test_embedding_gemma_as_ollama_writes_it(encoders, tmp_path):
    def as_ollama(metadata, arrays):
        own = [key for key in metadata if key.startswith("gemma-embedding.")]
        metadata |= {key.replace("gemma-embedding", "gemma3"): metadata.pop(key) for key in own}
        metadata["general.architecture"] = "gemma3"
        for old, new in ("dense_2", "dense.0"), ("dense_3", "dense.1"), ("output_norm", "norm"):
            arrays[f"{new}.weight"] = arrays.pop(f"{old}.weight")

    model = LoadedModel(rewritten(encoders / "gemma-embedding.gguf", tmp_path / "ollama.gguf", as_ollama))
    (expected,) = np.load(encoders / "gemma-embedding.npz").values()
    assert squared_error(pooled(model, EmbedRequest(TEXTS, normalize=False), "reference")[0], expected) < tolerance_of(
        "reference"
    )


@pytest.mark.parametrize("name", ["bert", "gemma-embedding", "qwen3-embedding"])
def test_short_texts_share_steps_and_nothing_else(encoders, name):
    model, random = LoadedModel(encoders / f"{name}.gguf"), np.random.default_rng(0)
    texts = [TEXTS[1][at : at + random.integers(1, 9)] for at in random.integers(60, size=150)] + TEXTS
    together, steps = pooled(model, EmbedRequest(texts), "cpu", (), 256, 256)
    assert len(steps) < 10
    with Model(encoders / f"{name}.gguf", backend="cpu") as alone:
        assert np.array_equal(together[-12:], [alone.embed(text) for text in texts[-12:]])
        assert np.array_equal(together, alone.embed(texts * 2)[: len(texts)])


def test_lengths_dimensions_and_token_ids(encoders):
    with Model(encoders / "bert.gguf", backend="cpu") as model:
        long, whole = "abcdefg " * 1000, model.embed(TEXTS[2])
        for text in long, long[:255], [1] * 257:
            with pytest.raises(PromptTooLongError, match="input 1 has more than the 256 tokens"):
                model.embed([long[:254], text])
        assert np.array_equal(model.embed(long, truncate=True), model.embed(long[:254]))
        assert np.array_equal(model.embed([[286, *TEXTS[2].encode(), 287]])[0], whole)
        assert not np.allclose(model.embed("<|im_end|>"), model.embed([[286, 258, 287]])[0], atol=1e-3)
        assert np.allclose(model.embed(TEXTS[2], dimensions=8), whole[:8] / np.linalg.norm(whole[:8]))
        for texts, options, cause in (
            ([[288]], {}, "input 0 has an unknown token"),
            (["a", []], {}, "input 1 is empty"),
            ([], {}, "number of texts"),
            ("a", {"dimensions": 97}, "have 96"),
        ):
            with pytest.raises(RequestError, match=cause):
                model.embed(texts, **options)


def test_ids_that_may_be_tiktokens_are_refused(encoders, monkeypatch):
    monkeypatch.setattr(prepare_pooling, "_TIKTOKEN_IDS", 288)
    with Model(encoders / "qwen3-embedding.gguf", backend="cpu") as model:
        assert np.array_equal(model.embed([[*b"Hi", 287]]), model.embed(["Hi"]))
        with pytest.raises(RequestError, match="check_embedding_ctx_length"):
            model.embed([[*b"Hi"]])


def test_a_rerankers_query_and_documents_stay_text_and_are_cut_on_request(encoders):
    with Model(encoders / "qwen3-reranker.gguf", backend="cpu", context=700) as model:
        with pytest.raises(PromptTooLongError, match="document 1"):
            model.rerank(QUERY, ["a", "b" * 700])
        with pytest.raises(PromptTooLongError, match="the query"):
            model.rerank("q" * 700, ["a"])
        cut = model.rerank("q" * 9000, ["a" * 9000, "b" * 9000, "b" * 800], truncate=True)
        assert cut[0] != cut[1] == cut[2]
    stored = LoadedModel(encoders / "qwen3-reranker.gguf")
    plain, typed = (prepare_texts(stored, RerankRequest(text, [text]), 700) for text in ("a", "<|im_end|>"))
    assert plain.new_sequence(0).tokens.count(258) == typed.new_sequence(0).tokens.count(258) == 2


def test_a_model_says_what_it_can_do_instead(encoders, tiny_model):
    with Model(encoders / "bert.gguf") as embedder, Model(tiny_model) as writer:
        for ask, cause in (
            (lambda: embedder.generate("Hi"), "cannot write text, but it can make embeddings"),
            (lambda: embedder.logits([1]), "cannot write text"),
            (lambda: embedder.rerank("a", ["b"]), "cannot rerank documents, but it can make embeddings"),
            (lambda: writer.embed("a"), "cannot make embeddings, but it can write text"),
        ):
            with pytest.raises(RequestError, match=cause):
                ask()
    with pytest.raises(LayerlineError, match="leave attention and kv_quant out"):
        LoadedModel(encoders / "bert.gguf", Features(kv_quant="q8_0"))


@pytest.mark.parametrize("backend_name", ["cpu", CUDA, VULKAN])
def test_the_real_minilm_models_match_transformers(backend_name):
    expected = np.load(REAL_RESULTS)
    with Model(EMBEDDER, backend=backend_name) as embedder, Model(CROSS_ENCODER, backend=backend_name) as reranker:
        vectors, scores = embedder.embed(SENTENCES), reranker.rerank(SEARCH, SENTENCES)
    cosines = (vectors * expected["embeddings"]).sum(axis=1) / np.linalg.norm(expected["embeddings"], axis=1)
    assert cosines.min() > 0.99999
    assert np.abs(scores - expected["scores"]).max() < (1e-3 if backend_name == "cpu" else 2e-2)
    assert np.argsort(scores).tolist() == np.argsort(expected["scores"]).tolist()


def test_a_cross_encoder_without_its_pooler_is_refused(encoders, tmp_path):
    def as_llama_cpp_writes_it(metadata, arrays):
        del metadata["bert.pooling_type"]
        arrays["cls.output.weight"] = np.ones(96, np.float32)

    with pytest.raises(LayerlineError, match="lacks BERT's pooler"):
        LoadedModel(rewritten(encoders / "bert.gguf", tmp_path / "cross.gguf", as_llama_cpp_writes_it))
