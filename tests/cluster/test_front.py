"""What every way in shares: the model's own sampling defaults, a cache for each API key, and an end to stalls."""

import http.client
import json
import secrets
import socket
import sys
import threading
from contextlib import ExitStack, closing, suppress

import gguf
import grpc
import psutil
import pytest
from layerline.client import Client, RequestError, Sampling
from layerline.engine import Model
from layerline.engine.chat.sampling_defaults import sampling_defaults
from layerline.engine.graph.tensors import Header
from layerline.engine.sampling.params import WHOLE_CONTEXT
from layerline.proto import coordinator_pb2 as pb
from layerline.proto.auth.tokens import bearer
from layerline.proto.coordinator_pb2_grpc import CoordinatorStub
from layerline.proto.net.addresses import Address

from support.processes import Processes, eventually, free_address, layerline_json, pinned

KEY = "the-usual-key"
LENGTH = 12
IMPATIENT = """
from layerline.cli.main import main
from layerline.coordinator import stalls
stalls.STALL_SECONDS, stalls.IDLE_SECONDS = 1.5, 2
main()
"""


def turns(text):
    return [{"role": "user", "content": text}]


# By route: its body for (a user's message, sampling settings), and where its response has the answer.
ROUTES = {
    "/v1/chat/completions": (
        lambda text, sampling: {"messages": turns(text), "max_tokens": LENGTH, **sampling},
        lambda body: body["choices"][0]["message"]["content"],
    ),
    "/v1/completions": (
        lambda text, sampling: {
            "prompt": f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n",
            "max_tokens": LENGTH,
            **sampling,
        },
        lambda body: body["choices"][0]["text"],
    ),
    "/v1/responses": (
        lambda text, sampling: {"input": text, "max_output_tokens": LENGTH, **sampling},
        lambda body: body["output"][0]["content"][0]["text"],
    ),
    "/v1/messages": (
        lambda text, sampling: {"messages": turns(text), "max_tokens": LENGTH, **sampling},
        lambda body: body["content"][0]["text"],
    ),
    "/api/chat": (
        lambda text, sampling: {
            "messages": turns(text),
            "stream": False,
            "options": {"num_predict": LENGTH} | sampling,
        },
        lambda body: body["message"]["content"],
    ),
    "/api/generate": (
        lambda text, sampling: {"prompt": text, "stream": False, "options": {"num_predict": LENGTH} | sampling},
        lambda body: body["response"],
    ),
}


@pytest.fixture(scope="module")
def greedy_model(tiny_model, tmp_path_factory):
    """Its file recommends a temperature of 0."""
    path, reader = tmp_path_factory.mktemp("models") / "greedy.gguf", gguf.GGUFReader(tiny_model)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), *field.types)
    writer.add_float32("general.sampling.temp", 0)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture(scope="module")
def cluster(greedy_model, tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("front")) as processes:
        processes.http = free_address()
        keys = [f"--api-key={key}" for key in (KEY, *(f"key-for-{route}" for route in [*ROUTES, "gRPC"]))]
        processes.coordinator(
            greedy_model,
            "--http",
            processes.http,
            *keys,
            program=[sys.executable, "-P", "-c", IMPATIENT],
            stages=pinned(a="0-2", b="3-5"),
        )
        processes.client = Client(processes.address, api_key=KEY)
        for name in "ab":
            processes.worker(name)
        processes.ready(stages=2)
        eventually(lambda: "Serving OpenAI" in processes.log("coordinator"))
        yield processes


def post(cluster, route, body, status=200):
    with closing(http.client.HTTPConnection(cluster.http, timeout=60)) as connection:
        connection.request("POST", route, json.dumps(body), {"x-api-key": KEY})
        response = connection.getresponse()
        assert response.status == status
        return json.load(response)


@pytest.fixture(scope="module")
def greedy(tiny_model):
    with Model(tiny_model, backend="cpu") as model:
        return model.generate("hi", Sampling(temperature=0), max_tokens=LENGTH).text


@pytest.mark.parametrize("route", ROUTES)
def test_a_route_samples_as_the_file_says_unless_the_request_does(cluster, greedy, route):
    body, answer = ROUTES[route]
    assert answer(post(cluster, route, body("hi", {}))) == greedy
    assert answer(post(cluster, route, body("hi", {"temperature": 0.8}))) != greedy


def test_python_and_the_command_line_sample_as_the_file_says_unless_told(cluster, greedy_model, greedy):
    with Model(greedy_model, backend="cpu") as model:
        for source in model, cluster.client:
            assert source.generate("hi", max_tokens=LENGTH).text == greedy
            assert source.generate("hi", Sampling(top_k=30), max_tokens=LENGTH).text == greedy
            assert source.generate("hi", Sampling(temperature=0.8, seed=1), max_tokens=LENGTH).text != greedy
    ask = "ask", "hi", "--coordinator", cluster.address, "--api-key", KEY, "--max-tokens", LENGTH
    assert layerline_json(*ask)["text"] == greedy
    assert layerline_json(*ask, "--temperature", 0.8, "--seed", 1)["text"] != greedy


def test_every_sampling_key_is_read_and_a_senseless_one_is_passed_over():
    def read(**keys):
        return sampling_defaults(Header({f"general.sampling.{key}": value for key, value in keys.items()}, {}))

    assert read(temp=0.6000000238, top_k=20, top_p=0.5, min_p=0.0, penalty_repeat=1.5, penalty_last_n=-1) == {
        "temperature": 0.6,
        "top_k": 20,
        "top_p": 0.5,
        "min_p": 0,
        "repeat_penalty": 1.5,
        "repeat_window": WHOLE_CONTEXT,
    }
    assert read(temp="hot", top_k=-1, top_p=7.0, mirostat=2) == {"top_k": 0}


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        ("hi", {"raw": True, "system": "Be brief."}),
        ("hi", {"raw": True, "tools": [{"type": "function", "function": {"name": "f"}}]}),
        ("hi", {"raw": True, "chat_template_kwargs": {"enable_thinking": False}}),
        (turns("hi"), {"raw": True}),
        ([1, 2], {"system": "Be brief."}),
    ],
    ids=json.dumps,
)
def test_what_needs_the_chat_template_is_refused_without_it(cluster, prompt, options):
    with pytest.raises(RequestError, match="uses no chat template"):
        cluster.client.generate(prompt, max_tokens=1, **options)


def test_ollamas_raw_refuses_a_system_message(cluster):
    refusal = post(cluster, "/api/generate", {"prompt": "hi", "raw": True, "system": "Be brief."}, status=400)
    assert "uses no chat template" in refusal["error"]


@pytest.mark.parametrize("route", [*ROUTES, "gRPC"])
def test_a_cached_prompt_is_seen_by_its_own_key_alone(cluster, route):
    private = secrets.token_hex(60)
    if route == "gRPC":
        cluster.client.generate(private, max_tokens=1)
    else:
        post(cluster, route, ROUTES[route][0](private, {}))
    with Client(cluster.address, api_key=f"key-for-{route}") as other:
        assert other.generate(private, max_tokens=1).cached_tokens == 0
    usage = post(cluster, "/v1/chat/completions", {"messages": turns(private), "max_tokens": 1})["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] > 60


def sent(cluster, data):
    connection = socket.socket()
    connection.settimeout(60)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(Address.parse(cluster.http))
    connection.sendall(data)
    return connection


def completion_request(**fields):
    body = json.dumps({"prompt": "hi", **fields})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nX-Api-Key: {KEY}\r\nContent-Length: {len(body)}"
    return f"{head}\r\n\r\n{body}".encode()


def grpc_channel(cluster):
    """With a small window."""
    return grpc.insecure_channel(cluster.address, [("grpc.enable_http_proxy", 0), ("grpc.http2.bdp_probe", 0)])


def client_ports(cluster):
    """Of the connections that the coordinator holds on its two ports for clients."""
    own = {Address.parse(address).port for address in (cluster.http, cluster.address)}
    held = psutil.Process(cluster.running["coordinator"].pid).net_connections("tcp")
    return {one.raddr.port for one in held if one.raddr and one.laddr.port in own}


def test_a_client_that_stops_sending_is_dropped_and_one_that_waits_for_its_answer_is_not(cluster):
    whole, never = completion_request(max_tokens=2), threading.Event()
    with ExitStack() as stack:
        stack.callback(never.set)
        with cluster.frozen("b"):
            waiting = stack.enter_context(sent(cluster, whole))
            *silent, trickling = [
                stack.enter_context(sent(cluster, part)) for part in (b"", whole[:40], whole[:-1], whole[:40])
            ]
            generate = stack.enter_context(grpc_channel(cluster)).stream_stream("/layerline.v1.Coordinator/Generate")
            call = generate(iter(never.wait, True), metadata=bearer(KEY), timeout=60)
            eventually(lambda: is_refused(trickling, b"x"))
            assert [connection.recv(1) for connection in silent] == [b""] * 3
            assert call.code() == grpc.StatusCode.ABORTED
        assert waiting.recv(12) == b"HTTP/1.1 200"


def is_refused(connection, data):
    with suppress(ConnectionError):
        return not connection.send(data)
    return True


def test_a_client_that_stops_reading_loses_its_place_and_its_connection(cluster):
    endless = pb.GenerateRequest(text="hi", n=16, ignore_end=True, sampling=pb.Sampling(logprobs=20))
    with (
        sent(cluster, completion_request(n=16, logprobs=20, ignore_eos=True, stream=True)) as connection,
        grpc_channel(cluster) as channel,
    ):
        call = CoordinatorStub(channel).Generate(endless, metadata=bearer(KEY))
        assert connection.recv(12) == b"HTTP/1.1 200"
        assert next(call).tokens
        eventually(lambda: not client_ports(cluster))
        assert cluster.model()["active_requests"] == 0
    assert cluster.client.generate("hi", max_tokens=1).tokens  # its idle connection was closed too
    assert "Traceback" not in cluster.log("coordinator")
