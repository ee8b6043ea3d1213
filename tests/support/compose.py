"""Runs docker-compose.yml with no Docker: a container is a plain process, with a network namespace and a host name."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from support.network import HUB, Hosts

ROOT = Path(__file__).parents[2]


def compose_config(*flags, **variables):
    command = ["docker-compose", "--env-file", os.devnull, *flags, "config", "--format", "json"]
    return json.loads(subprocess.check_output(command, cwd=ROOT, env={"PATH": os.environ["PATH"], **variables}))


def instruction(name):
    """The argument of the Dockerfile's first instruction of that name."""
    return re.search(rf"^{name} (.*)", (ROOT / "Dockerfile").read_text().replace("\\\n", " "), re.MULTILINE)[1]


class Compose(Hosts):
    """Commands, environments and health checks are the files' own. Paths in volumes are moved into `folder`."""

    def __init__(self, folder, **variables):
        super().__init__(folder)
        self.services = compose_config(**variables)["services"]
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{self.addresses[HUB]} coordinator\n")

    def up(self, container):
        """It is named as its service, perhaps with a number."""
        command = [*json.loads(instruction("ENTRYPOINT")), *self._service(container)["command"]]
        self.start(container, program=self._inside(container, command))

    def execute(self, container, *command):
        inside = [*self.on(container), *self._inside(container, command)]
        return subprocess.run(inside, capture_output=True, text=True, timeout=120)

    def is_healthy(self, container):
        _, *command = self._service(container)["healthcheck"]["test"]
        return self.execute(container, *command).returncode == 0

    def is_healthy_by_the_image(self, container):
        return self.execute(container, *json.loads(instruction("HEALTHCHECK").partition("CMD")[2])).returncode == 0

    def _service(self, container):
        return self.services[re.sub(r"-\d+$", "", container)]

    def _inside(self, container, command):
        service = self._service(container)
        sources = {target: f"{container}-{Path(target).parent.name}" for target in json.loads(instruction("VOLUME"))}
        sources |= {volume["target"]: volume["source"] for volume in service["volumes"]}

        def moved(text):
            pattern = "|".join(map(re.escape, sources))
            return re.sub(rf"(^|=)({pattern})", lambda found: f"{found[1]}{self.folder / sources[found[2]]}", text)

        settings = [*shlex.split(instruction("ENV")), *map("=".join, service["environment"].items())]
        settings.append(f"PATH={Path(sys.executable).parent}:/usr/bin:/bin")
        script = f'hostname {container} && mount --bind "$0" /etc/hosts && exec "$@"'
        isolated = ["unshare", "--uts", "--mount", "sh", "-c", script, str(self.folder / "hosts"), "env", "-i"]
        return [*isolated, *map(moved, [*settings, *command])]
