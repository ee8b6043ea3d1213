"""Real coordinators and workers, as a user would start them."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from tempfile import NamedTemporaryFile

import yaml
from layerline.client import Client, UnavailableError

from support.forked import Forked

LAYERLINE = [sys.executable, "-P", "-m", "layerline.cli"]
UNFORKED = ["env", *LAYERLINE]  # with the interpreter's own start and end


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def layerline(*arguments, input="", prefix=(), variables=None, **options):
    command = [*prefix, *LAYERLINE, *map(str, arguments)]
    if input or options or not Forked.can_run(command):
        options = {"env": os.environ | (variables or {}), **options}
        return subprocess.run(command, input=input, capture_output=True, text=True, timeout=120, **options)
    with NamedTemporaryFile("r") as stdout, NamedTemporaryFile("r") as stderr:
        process = Forked(command, os.devnull, stdout.name, stderr.name, variables)
        try:
            return subprocess.CompletedProcess(command, process.wait(120), stdout.read(), stderr.read())
        finally:
            process.kill()


def layerline_json(*arguments, **options):
    result = layerline(*arguments, "--json", **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def assert_one_line_error(result, *phrases):
    assert result.returncode != 0
    assert result.stdout == ""
    assert result.stderr.startswith("error: "), result.stderr
    assert result.stderr.count("\n") == 1, result.stderr
    for phrase in phrases:
        assert phrase in result.stderr


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.03)
    return value


def secrets_in(state):
    return json.loads((state / "coordinator-v1" / "secrets.json").read_text())


def pinned(**layers):
    return [{"worker": worker, "layers": layer_range} for worker, layer_range in layers.items()]


class Processes:
    """One cluster. Logs go to files in `folder`, and are printed at the end for pytest to show on a failure."""

    def __init__(self, folder, shows_logs=True):
        self.folder, self.address, self.running = folder, free_address(), {}
        self.client = Client(self.address)
        self._shows_logs = shows_logs
        self.state = folder / "state"
        self.joining = ["--coordinator", self.address]

    def coordinator(self, model, *flags, fleet=None, program=LAYERLINE, **settings):
        config = self.write_policy({"models": [{"source": str(model), **settings}], **(fleet or {})})
        flags = "--config", config, "--listen", self.address, "--state-dir", self.state, *flags
        return self.start("coordinator", "coordinator", *flags, program=program)

    def serve_on_two_stages(self, models):
        """With HTTP at `self.http`, and the workers a and b."""
        self.http = free_address()
        self.coordinator("", "--http", self.http, fleet={"models": models})
        for name in "ab":
            self.worker(name)
        eventually(lambda: all(one["ready"] and len(one["stages"]) == 2 for one in self.status()["models"]))
        eventually(lambda: "Serving OpenAI" in self.log("coordinator"))

    def use_secrets(self):
        """Takes the token and the API key from the coordinator's state folder, once it listens."""
        eventually(lambda: "Add a worker" in self.printed("coordinator"))
        kept = secrets_in(self.state)
        self.token, self.key = kept["join_token"], kept["api_keys"].get("default")
        self.joining = [*self.joining[:2], "--token", self.token]
        self.client.close()
        self.client = Client(self.address, api_key=self.key)

    def admin(self, *arguments):
        return layerline(*arguments, "--coordinator", self.address, "--state-dir", self.state)

    def write_policy(self, policy):
        (self.folder / "fleet.yaml").write_text(yaml.safe_dump(policy))
        return self.folder / "fleet.yaml"

    def worker(self, name, *flags, backend="cpu", **options):
        flags += ("--name", name, "--threads", 1, "--cache-dir", self.folder / f"cache-{name}")
        flags += ("--state-dir", self.folder / f"state-{name}", *(["--backend", backend] * bool(backend)))
        return self.start(name, "worker", *self.joining, *flags, **options)

    def start(self, name, *arguments, prefix=(), program=LAYERLINE):
        command = [*prefix, *program, *map(str, arguments)]
        with (self.folder / f"{name}.log").open("a") as log, (self.folder / f"{name}.out").open("a") as out:
            if Forked.can_run(command):
                self.running[name] = Forked(command, os.devnull, out.name, log.name)
            else:
                self.running[name] = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=out, stderr=log)
        return self.running[name]

    @contextmanager
    def frozen(self, name):
        (process := self.running[name]).send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            process.send_signal(signal.SIGCONT)

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def printed(self, name):
        return (self.folder / f"{name}.out").read_text()

    def kill(self, name):
        self.running[name].kill()
        self.running[name].wait()

    def status(self):
        try:
            return self.client.status()
        except UnavailableError:
            return {"workers": [], "models": [{"ready": False, "stages": [], "state": "", "detail": ""}]}

    def states(self):
        return sorted(worker["state"] for worker in self.status()["workers"])

    def worker_status(self, name):
        return next((worker for worker in self.status()["workers"] if worker["name"] == name), {"state": None})

    def holders(self):
        return [stage["worker"] for stage in self.model()["stages"]]

    def model(self):
        return self.status()["models"][0]

    def ready(self, stages):
        """Waits until the model is served by exactly that many stages."""
        return eventually(lambda: (model := self.model())["ready"] and len(model["stages"]) == stages and model)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.client.close()
        for name, process in self.running.items():
            process.kill()
            process.wait()
            if self._shows_logs:
                print(f"--- {name}\n{self.log(name)}")
