"""Several keys on one coordinator: usage, limits, turns, and cancelling."""

import http.client
import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from layerline.client import Admin, Client
from layerline.engine.errors import CancelledByAdminError, UnknownModelError

from support.adapters import write_adapter
from support.processes import Processes, assert_one_line_error, eventually, free_address, secrets_in

MESSAGES = [{"role": "user", "content": "hi"}]
SHORT = {"model": "open", "prompt": "a confidential prompt", "max_tokens": 5, "ignore_eos": True}
ROUTES = {
    "/v1/chat/completions": {"messages": MESSAGES},
    "/v1/completions": {"prompt": "hi"},
    "/v1/responses": {"input": "hi"},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 1},
    "/v1/messages/count_tokens": {"messages": MESSAGES},
    "/v1/embeddings": {"input": "hi"},
    "/v1/rerank": {"query": "hi", "documents": ["a"]},
    "/completion": {"prompt": "hi"},
    "/infill": {},
    "/tokenize": {"content": "hi"},
    "/detokenize": {"tokens": [1]},
    "/api/chat": {"messages": MESSAGES},
    "/api/generate": {"keep_alive": 0},
    "/api/embed": {"keep_alive": 0},
    "/api/embeddings": {"prompt": "hi"},
    "/api/show": {},
}


class Team(Processes):
    def begin(self, models):
        self.http = free_address()
        (self.folder / "coordinator.out").write_text("")
        (self.folder / "coordinator.log").write_text("")
        self.coordinator(None, "--http", self.http, "--secure", "--no-https", fleet={"models": models})
        self.use_secrets()
        self.admin_key = secrets_in(self.state)["admin_key"]
        self.manage = Admin(self.address, admin_key=self.admin_key)

    def send(self, key, path, body=None):
        connection = http.client.HTTPConnection(self.http, timeout=60)
        connection.request("GET" if body is None else "POST", path, body and json.dumps(body), {"X-Api-Key": key})
        return connection

    def call(self, key, path, body=None):
        return answer_of(self.send(key, path, body))

    def usage(self, name):
        return next(key for key in self.manage.keys() if key["name"] == name)  # noqa: SIM118


def answer_of(connection):
    response = connection.getresponse()
    answer = response.status, response.read().decode()
    connection.close()
    return answer


@pytest.fixture(scope="module")
def team(tiny_model, converted, encoders, tmp_path_factory):
    with Team(folder := tmp_path_factory.mktemp("team")) as started:
        adapter = {"path": str(write_adapter("everything", folder / "adapter")), "name": "private-tuned"}
        private = {"name": "private", "aliases": ["hidden-*"], "lora": [adapter], "preload": False}
        models = [
            {"source": str(tiny_model), "name": "open", "aliases": ["gpt-*"], "max_running": 64, "max_queue": 2},
            {"source": str(converted("llama-biased")), **private},
            {
                "source": str(encoders / "bert.gguf"),
                "name": "private-vectors",
                "preload": False,
                "max_running": 64,
                "max_queue": 0,
            },
        ]
        started.begin(models)
        started.worker("a")
        started.ready(stages=1)
        yield started


def test_usage_is_counted_and_logged_and_shown_to_those_who_may_see_it(team):
    ada, prometheus = team.manage.add_key("ada"), team.admin("keys", "--add", "prom", "--sees-usage").stdout.strip()
    usage = json.loads(team.call(ada, "/v1/completions", SHORT | {"model": "gpt-4"})[1])["usage"]
    vectors = json.loads(team.call(ada, "/v1/embeddings", {"model": "private-vectors", "input": ["a b", "c"]})[1])
    assert team.call(ada, "/v1/completions", SHORT | {"prompt": [1] * 3000})[0] == 400
    prompt = usage["prompt_tokens"] + vectors["usage"]["prompt_tokens"]

    listed = {key["name"]: key for key in json.loads(team.admin("keys", "--json").stdout)["keys"]}
    assert [listed["ada"][name] for name in ("requests", "prompt_tokens", "generated_tokens")] == [2, prompt, 5]
    assert listed["ada"]["last_used"] and listed["prom"]["last_used"] is None
    assert re.search(rf"^ada +2 +{prompt} +5 +\d{{4}}-", team.admin("keys", "--usage").stdout, re.MULTILINE)
    assert team.admin("keys").stdout.split() == [name for name in listed if name != "(admin)"]

    lines = re.findall(r"Request id=\w+ key=ada (.*) seconds=[\d.]+ outcome=(\w+)", team.log("coordinator"))
    assert lines[0] == (f'model="open" prompt_tokens={usage["prompt_tokens"]} generated_tokens=5', "length")
    assert [outcome for _, outcome in lines] == ["length", "stop", "refused"]
    assert "confidential" not in team.log("coordinator")

    for key, may_see in (ada, True), (prometheus, True), (team.admin_key, True), (team.key, False):
        metrics = team.call(key, "/metrics")[1]
        assert ('layerline_key_tokens_total{key="ada",kind="generated"} 5.0' in metrics) == may_see
        assert ('"ada"' in metrics + team.call(key, "/dashboard/usage")[1]) == may_see
    assert "key=ada" not in team.call(team.key, "/dashboard/state")[1]


def test_a_key_with_some_models_finds_no_way_to_the_others(team):
    key = team.admin("keys", "--add", "guest", "--model", "gpt-4").stdout.strip()
    assert team.usage("guest")["models"] == ["open"]
    for name in "private", "private:latest", "hidden-1", "private-tuned", "private-vectors":
        answers = {path: team.call(key, path, body | {"model": name}) for path, body in ROUTES.items()}
        answers |= {path: team.call(key, path + name) for path in ("/v1/models/", "/props?model=")}
        assert {path: status for path, (status, _) in answers.items()} == dict.fromkeys(answers, 404)
        assert all('name one of open"' in text for _, text in answers.values())
        assert team.call(key, "/api/pull", {"model": name})[0] == 403
    for path in "/v1/models", "/api/tags", "/api/ps", "/dashboard/state":
        text = team.call(key, path)[1]
        assert '"open"' in text and "private" not in text, path
    assert team.call(key, "/metrics")[0] == 403

    with Client(team.address, api_key=key) as client:
        assert [model["name"] for model in client.status()["models"]] == ["open"]
        assert client.generate([1], max_tokens=1).tokens  # its one model is its default
        for refused in lambda: client.generate([1], model="private"), lambda: client.embed(["a"], model="hidden-1"):
            with pytest.raises(UnknownModelError, match="this key has no model"):
                refused()
        team.manage.change_key("guest", models=["private-tuned"])
        assert client.generate([1], model="private-tuned", max_tokens=1).tokens
        for name in "", "private", "open":
            with pytest.raises(UnknownModelError, match=r"name one of private-tuned$"):
                client.generate([1], model=name)
        team.manage.change_key("guest", max_requests=3)
        assert team.usage("guest")["models"] == ["private-tuned"]
        assert team.admin("keys", "--change", "guest", "--all-models").returncode == 0
        assert len(client.status()["models"]) == 3


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("keys --add typo --model opne", "there is no model 'opne'"),
        ("keys --max-requests 1", "--add NAME or --change NAME"),
        ("keys --change nobody --max-requests 1", "no key called 'nobody'"),
        ("cancel", "either a request's ID or --key"),
        ("cancel 123", "no request '123' is running"),
        ("cancel --key nobody", "no key called 'nobody'"),
    ],
)
def test_mistakes_are_named(team, arguments, phrase):
    assert_one_line_error(team.admin(*arguments.split()), phrase)
    assert "typo" not in team.manage.key_names()


def test_a_full_queue_takes_another_key_up_to_its_limit_and_an_admin_cancels(team):
    busy, modest = team.manage.add_key("busy"), team.manage.add_key("modest", max_requests=2)
    with Client(team.address, api_key=modest) as client, ThreadPoolExecutor() as threads:
        with team.frozen("a"):
            flood = [team.send(busy, "/v1/completions", SHORT | {"stream": number == 0}) for number in range(66)]
            eventually(lambda: team.model()["active_requests"] == 66)
            assert team.call(busy, "/v1/completions", SHORT)[0] == 429
            kept = team.send(modest, "/v1/completions", SHORT)
            eventually(lambda: team.model()["active_requests"] == 67)
            resuming = threads.submit(client.generate, [1, 2, 3], model="open")
            eventually(lambda: team.model()["active_requests"] == 68)
            status, text = team.call(modest, "/v1/embeddings", {"model": "private-vectors", "input": "a"})
            assert (status, "limit of requests at once, 2" in text) == (429, True)

            latest = team.manage.requests()[-1]
            assert (latest["key"], latest["model"], latest["state"]) == ("modest", "open", "queued")
            assert team.call(modest, "/dashboard/cancel", {"id": latest["id"]})[0] == 403
            assert re.search(rf"{latest['id']} +modest +open +queued", team.admin("requests").stdout)
            assert team.admin("cancel", latest["id"]).returncode == 0
            with pytest.raises(CancelledByAdminError, match="an admin has cancelled"):
                resuming.result(60)
            assert "Cancelled 66 requests" in team.admin("cancel", "--key", "busy").stderr
            answers = list(map(answer_of, flood))
            assert [status for status, _ in answers] == [200] + [410] * 65
            assert all("an admin has cancelled" in text for _, text in answers)
        assert answer_of(kept)[0] == 200
    assert team.usage("modest")["requests"] == 2
    assert team.log("coordinator").count("outcome=cancelled_by_admin") == 67
    eventually(lambda: team.model()["pages_in_use"] == 0)


def test_embeddings_share_their_queue_and_can_be_cancelled_too(team):
    key, body = team.manage.add_key("indexer"), {"model": "private-vectors", "input": "a"}
    team.manage.load("private-vectors")
    with team.frozen("a"):
        flood = [team.send(key, "/v1/embeddings", body) for _ in range(64)]
        eventually(lambda: team.status()["models"][2]["active_requests"] == 64)
        assert team.call(key, "/v1/embeddings", body)[0] == 429
        other = team.send(team.key, "/v1/embeddings", body | {"input": ["a"] * 600})
        eventually(lambda: team.status()["models"][2]["active_requests"] > 64)
        assert team.manage.cancel_all("indexer") == 64
        assert {answer_of(one)[0] for one in flood} == {410}
    assert answer_of(other)[0] == 200


def test_usage_and_limits_outlast_a_restart(tiny_model, tmp_path):
    with Team(tmp_path) as team:
        team.begin(models := [{"source": str(tiny_model), "name": "open"}])
        team.worker("a")
        team.ready(stages=1)
        assert team.call(team.manage.add_key("ada", max_requests=4), "/v1/completions", SHORT)[0] == 200
        before = team.usage("ada")
        team.running["coordinator"].send_signal(signal.SIGTERM)
        assert team.running["coordinator"].wait(60) == 0
        team.begin(models)
        assert team.usage("ada") == before
        assert (before["generated_tokens"], before["max_requests"]) == (5, 4)
