"""A SOCKS5 proxy on loopback that leads every connection to one server, whatever host is asked for."""

import select
import socket
import threading
from socketserver import BaseRequestHandler, ThreadingTCPServer


class SocksProxy(ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.connections = target, 0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Handler(BaseRequestHandler):
    def handle(self):
        def read(count):
            return self.request.recv(count, socket.MSG_WAITALL)

        read(read(2)[1])
        self.request.sendall(b"\5\0")  # no authentication
        read(({1: 4, 4: 16}.get(read(4)[3]) or read(1)[0]) + 2)
        self.server.connections += 1
        with socket.create_connection(self.server.target) as target:
            self.request.sendall(b"\5\0\0\1" + bytes(6))
            others = {self.request: target, target: self.request}
            while data := (ready := select.select(others, [], [])[0][0]).recv(1 << 16):
                others[ready].sendall(data)
