"""Embeddings and reranking through every front end, with real models on two stages."""

import asyncio
import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import grpc
import numpy as np
import ollama
import openai
import pytest
from layerline.client import AsyncClient, Client, RequestError
from layerline.coordinator.rpc.pooling import embed_events
from layerline.engine import Model
from layerline.engine.files.sources import resolve_model
from layerline.engine.requests.embedding import Pooled
from layerline.proto import coordinator_pb2 as pb
from layerline.proto.coordinator_pb2_grpc import CoordinatorServicer, add_CoordinatorServicer_to_server

from support.browser import chromium, expect, region, watched_page
from support.processes import Processes, assert_one_line_error, eventually, layerline, pinned

TEXTS = ["A cat sits on the mat.", "Crème brûlée in Zürich", "東京 is a LARGE city", "Cats purr when they are content."]
QUERY, LONG = "Why do cats purr?", "many words " * 600


@pytest.fixture(scope="module")
def files(private_cache):
    return {
        "embedder": resolve_model("sentence-transformers/all-MiniLM-L6-v2"),
        "reranker": resolve_model("cross-encoder/ms-marco-MiniLM-L6-v2"),
    }


@pytest.fixture(scope="module")
def served(files, tmp_path_factory):
    models = [{"source": str(path), "name": name, "stages": pinned(a="0-2", b="3-5")} for name, path in files.items()]
    with Processes(tmp_path_factory.mktemp("pooling")) as processes:
        processes.serve_on_two_stages(models)
        processes.openai = openai.OpenAI(base_url=f"http://{processes.http}/v1", api_key="unused", max_retries=0)
        yield processes


@pytest.fixture(scope="module")
def vectors(files):
    with Model(files["embedder"], backend="cpu") as model:
        return model.embed(TEXTS)


@pytest.fixture(scope="module")
def scores(files):
    with Model(files["reranker"], backend="cpu") as model:
        return model.rerank(QUERY, TEXTS)


def post(served, path, body=None):
    with closing(HTTPConnection(served.http, timeout=60)) as connection:
        connection.request("POST" if body else "GET", path, body and json.dumps(body))
        response = connection.getresponse()
        return response.status, json.load(response)


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, atol=1e-6, strict=False)
    assert np.shape(got) == np.shape(expected)


def test_openai(served, vectors):
    def embed(given, **fields):
        reply = served.openai.embeddings.create(model="embedder", input=given, **fields)
        openai.types.CreateEmbeddingResponse.model_validate(reply.model_dump())
        assert [one.index for one in reply.data] == list(range(len(reply.data)))
        return [one.embedding for one in reply.data], reply.usage.prompt_tokens

    ids = [
        post(served, "/tokenize", {"model": "embedder", "content": text, "add_special": True})[1]["tokens"]
        for text in TEXTS
    ]
    for form in {}, {"encoding_format": "float"}:  # the client's default is base64
        assert_close(embed(TEXTS[0], **form)[0], vectors[:1])
        assert_close(embed(TEXTS * 25, **form)[0], np.tile(vectors, (25, 1)))  # which is sent in parts
    assert_close(embed(ids[0])[0], vectors[:1])
    assert embed(ids) == (embed(TEXTS)[0], sum(map(len, ids)))
    assert_close(embed(TEXTS, dimensions=8)[0], vectors[:, :8] / np.linalg.norm(vectors[:, :8], axis=1, keepdims=True))
    assert embed(LONG, extra_body={"truncate": True})[1] == served.model()["context"]


def test_ollama(served, vectors):
    client = ollama.Client(f"http://{served.http}")
    assert_close(client.embed("embedder:latest", TEXTS).embeddings, vectors)
    assert np.shape(client.embed("embedder", LONG, dimensions=8).embeddings) == (1, 8)
    assert client.embed("embedder").embeddings == []
    with pytest.raises(ollama.ResponseError, match="tokens"):
        client.embed("embedder", LONG, truncate=False)
    raw = np.array(client.embeddings("embedder", TEXTS[0]).embedding)
    assert np.linalg.norm(raw) > 2
    assert_close(raw / np.linalg.norm(raw), vectors[0])


def test_rerank(served, scores):
    body = {"model": "reranker", "query": QUERY, "documents": TEXTS}
    results = post(served, "/v1/rerank", body)[1]["results"]
    assert [one["index"] for one in results] == np.argsort(scores)[::-1].tolist()
    assert_close([one["relevance_score"] for one in results], sorted(scores, reverse=True))
    more = {"documents": [{"text": text} for text in TEXTS], "top_n": 1, "return_documents": True}
    for path in "/rerank", "/v2/rerank":
        assert post(served, path, body | more)[1]["results"] == [results[0] | {"document": {"text": TEXTS[3]}}]
    cut = post(
        served, "/v2/rerank", body | {"documents": [LONG] * 12, "max_tokens_per_doc": 4000, "return_documents": True}
    )
    assert [one["document"]["text"] for one in cut[1]["results"]] == [LONG] * 12


def test_the_python_clients(served, vectors, scores):
    async def asynchronous():
        async with AsyncClient(served.address) as client:
            with pytest.raises(RequestError, match="tokens"):
                await client.embed(LONG, model="embedder")
            return await client.embed(TEXTS, model="embedder"), await client.rerank(QUERY, TEXTS, model="reranker")

    client = served.client
    blocking = client.embed(iter(TEXTS), model="embedder"), client.rerank(QUERY, TEXTS, model="reranker")
    for embedded, scored in blocking, asyncio.run(asynchronous()):
        assert_close(embedded, vectors)
        assert_close(scored, scores)
    assert client.embed(LONG, dimensions=8, truncate=True, model="embedder").shape == (8,)
    assert client.embed(["a"] * 700, model="embedder").shape == (700, 384)  # in two messages
    with pytest.raises(RequestError, match="put it in a list"):
        client.rerank(QUERY, "one", model="reranker")
    with pytest.raises(RequestError, match="embed"):
        client.rerank(QUERY, TEXTS, model="embedder")


def test_the_clients_try_a_full_queue_again():
    is_full = itertools.cycle([True, False])

    class Busy(CoordinatorServicer):
        def Rerank(self, request, context):
            if next(is_full):
                context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "full")
            return pb.RerankReply(scores=[2])

        def Embed(self, request, context):
            self.Rerank(request, context)
            yield from embed_events(Pooled(np.ones((1, 1), np.float32), 1))

    async def asynchronous():
        async with AsyncClient(address) as client:
            return (await client.embed("a")).tolist(), await client.rerank("a", ["b"])

    server = grpc.server(ThreadPoolExecutor(1))
    add_CoordinatorServicer_to_server(Busy(), server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        with Client(address) as client:
            assert (client.embed("a").tolist(), client.rerank("a", ["b"])) == asyncio.run(asynchronous()) == ([1], [2])
    finally:
        server.stop(0)


def test_the_largest_reply_suits_any_grpc_client():
    sizes = [event.ByteSize() for event in embed_events(Pooled(np.zeros((2048, 4096), np.float32), 1))]
    assert max(sizes) < 4 << 20 and sum(sizes) > 32 << 20


@pytest.mark.parametrize(
    ("path", "body", "phrase"),
    [
        ("/v1/embeddings", {"input": ["a", "b", LONG]}, "input 2"),
        ("/v1/embeddings", {"input": []}, "number of texts"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "number of texts"),
        ("/v1/embeddings", {"input": ["a", 1]}, "input is not valid"),
        ("/v1/embeddings", {"input": [101, 10**6, 102]}, "token"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, "384"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ("/v1/embeddings", {"input": "a", "model": "reranker"}, "rank"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "embed"),
        ("/v1/messages/count_tokens", {"messages": [{"role": "user", "content": "a"}]}, "embed"),
        ("/v1/rerank", {"query": "a", "documents": ["a", {"image": "b"}]}, "documents[1] has no text"),
        ("/v1/rerank", {"query": "a", "documents": ["a"], "top_n": 0}, "top_n"),
        ("/v1/rerank", {"query": "a", "documents": ["a"], "max_tokens_per_doc": 9}, "cut only at the context"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(served, path, body, phrase):
    status, reply = post(served, path, {"model": "embedder"} | body)
    assert status == 400
    assert phrase in reply["error"]["message"]


def test_a_client_that_leaves_frees_its_work(served):
    with served.frozen("b"):
        with closing(HTTPConnection(served.http)) as connection:
            connection.request("POST", "/v1/embeddings", json.dumps({"model": "embedder", "input": TEXTS}))
            eventually(lambda: served.model()["active_requests"])
        eventually(lambda: not served.model()["active_requests"])


def test_capabilities_are_listed(served):
    expected = [["embedding"], ["rerank"]]
    assert [one.capabilities for one in served.openai.models.list()] == expected
    assert [one["capabilities"] for one in served.status()["models"]] == expected
    assert [
        ollama.Client(f"http://{served.http}").show(name).capabilities for name in ("embedder", "reranker")
    ] == expected
    assert post(served, "/props?model=embedder")[1]["capabilities"] == expected[0]
    assert post(served, "/v1/models/embedder")[1]["meta"]["n_embd"] == 384


def test_commands_that_need_text_say_so(served, files):
    at = "--coordinator", served.address
    assert_one_line_error(layerline("ask", "Hi", "--model", "embedder", *at), "writes no text", "/v1/embeddings")
    assert_one_line_error(layerline("chat", "--model", "reranker", *at), "writes no text", "/v1/rerank")
    for command in ["run", files["embedder"], "Hi"], ["bench", files["embedder"]]:
        assert_one_line_error(layerline(*command), "writes no text")


def test_the_dashboard_offers_no_chat(served):
    with chromium() as browser, watched_page(browser) as page:
        page.goto(f"http://{served.http}/")
        expect(region(page, "embedder").locator(".facts")).to_contain_text("embedding")
        expect(region(page, "Chat")).to_contain_text("No model here writes text")
