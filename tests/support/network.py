"""A cluster whose hosts are network namespaces, joined by a bridge that leads nowhere else."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress
from itertools import count

from support.forked import enter_namespace
from support.processes import Processes, layerline

HUB, PORT = "coordinator", 7470
_BEHIND_NAT = 128  # the upper half of the network


def can_make_namespaces():
    return os.geteuid() == 0 and bool(shutil.which("ip")) and not subprocess.run(["unshare", "-n", "true"]).returncode


class Hosts(Processes):
    """Each process gets a host of its own name. `address` is a port on loopback that leads to the coordinator's."""

    def __init__(self, folder, shows_logs=True):
        super().__init__(folder, shows_logs)
        self.addresses, self._numbers, self._behind_nat = {}, count(1), set()
        self._cleanup, self._prefix = ExitStack(), f"layerline-{secrets.token_hex(4)}"
        self.add_host(HUB)
        self.joining = ["--coordinator", f"{self.addresses[HUB]}:{PORT}"]
        listener = self._cleanup.enter_context(socket.create_server(("127.0.0.1", int(self.address.split(":")[1]))))
        self._cleanup.callback(listener.shutdown, socket.SHUT_RDWR)
        threading.Thread(target=self._relay, args=(listener,), daemon=True).start()

    def coordinator(self, model, *flags, **settings):
        super().coordinator(model, "--listen", f"0.0.0.0:{PORT}", *flags, **settings)
        if "--insecure" not in flags:
            self.use_secrets()

    def restart_coordinator(self, signal_number=signal.SIGKILL):
        (process := self.running[HUB]).send_signal(signal_number)
        process.wait(120)
        super().start(HUB, program=process.args)

    def start(self, name, *arguments, prefix=(), host=None, **options):
        self.add_host(host := host or name)
        return super().start(name, *arguments, prefix=[*self.on(host), *prefix], **options)

    def run(self, host, *arguments, **environment):
        self.add_host(host)
        return layerline(*arguments, prefix=self.on(host), variables=environment)

    def add_host(self, host, behind_nat=False):
        """A host behind NAT dials out and gets replies, but no other can dial it."""
        if host in self.addresses:
            return
        self._behind_nat |= {host} if behind_nat else set()
        subprocess.run(["ip", "netns", "add", self._namespace(host)], check=True)
        self._cleanup.callback(subprocess.run, ["ip", "netns", "delete", self._namespace(host)])
        if host == HUB:
            self.ip(host, "link add eth0 address 02:00:00:00:00:01 type bridge")
        else:
            self.ip(HUB, f"link add to-{host} type veth peer name eth0 netns {self._namespace(host)}")
            self.ip(HUB, f"link set to-{host} master eth0 up")
        self.move(host)
        # Only a connection that is being opened has no source address yet. So this needs no firewall tools.
        self.ip(host, f"rule add from 0.0.0.0/32 to 192.0.2.{_BEHIND_NAT}/25 prohibit")
        for device in ("eth0", "lo"):
            self.ip(host, f"link set {device} up")

    def on(self, host):
        return ["ip", "netns", "exec", self._namespace(host)]

    def ip(self, host, command):
        subprocess.run(["ip", "-n", self._namespace(host), *command.split()], check=True)

    def move(self, host):
        """Gives it an address that no host has had."""
        self.addresses[host] = f"192.0.2.{next(self._numbers) + _BEHIND_NAT * (host in self._behind_nat)}"
        self.ip(host, "-4 address flush dev eth0")
        self.ip(host, f"address add {self.addresses[host]}/24 dev eth0")

    @contextmanager
    def unplugged(self, host):
        self.ip(HUB, f"link set to-{host} nomaster")
        yield
        self.ip(HUB, f"link set to-{host} master eth0")

    @contextmanager
    def parted(self, *hosts):
        """From each other, in silence. All of them still reach the rest."""
        for state in ("on", "off"):
            for host in hosts:
                self.ip(HUB, f"link set to-{host} type bridge_slave isolated {state}")
            if state == "on":
                yield

    def ways(self):
        """Of the links that are open, by their ends: {"ab": "direct"}."""
        links = self.status().get("links", ())
        return {link["source"] + link["target"]: link["way"] for link in links if not link["problem"]}

    def process_ids(self):
        listings = (subprocess.check_output(["ip", "netns", "pids", self._namespace(host)]) for host in self.addresses)
        return [int(number) for listing in listings for number in listing.split()]

    def __exit__(self, *exception):
        with self._cleanup:
            super().__exit__(*exception)
            for number in self.process_ids():  # what those processes have started
                with suppress(ProcessLookupError):
                    os.kill(number, signal.SIGKILL)

    def _namespace(self, host):
        return f"{self._prefix}-{host}"

    def _relay(self, listener):
        """This thread alone moves into the coordinator's namespace."""
        enter_namespace(self._namespace(HUB))
        with suppress(OSError):
            while outer := listener.accept()[0]:
                inner = socket.socket()
                inner.connect_ex(("127.0.0.1", PORT))
                for ends in (outer, inner), (inner, outer):
                    threading.Thread(target=_pump, args=ends, daemon=True).start()


def _pump(source, target):
    with source:
        with suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
