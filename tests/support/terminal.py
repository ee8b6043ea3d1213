"""A program on a pseudo-terminal, with an emulator to say what the screen shows."""

import fcntl
import os
import pty
import select
import struct
import subprocess
import termios
import time

import pyte


class Terminal:
    def __init__(self, command, rows=24, **options):
        self._keyboard, line = pty.openpty()
        fcntl.ioctl(line, termios.TIOCSWINSZ, struct.pack("4H", rows, 80, 0, 0))
        self._screen, self.received = pyte.HistoryScreen(80, rows, history=10_000), b""
        self._screen.write_process_input = self.type  # it answers where the cursor is
        self._stream = pyte.ByteStream(self._screen)
        environment = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES")}
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), line)
        self.process = subprocess.Popen(command, env=environment | {"TERM": "xterm"}, **streams, **options)
        os.close(line)

    def type(self, keys):
        os.write(self._keyboard, keys.encode())

    def lines(self):
        """Those that have scrolled away too."""
        gone = ("".join(line[column].data for column in range(80)) for line in self._screen.history.top)
        return [line.rstrip() for line in (*gone, *self._screen.display)]

    def wait_for(self, line):
        """Until the cursor is on a line that reads so."""
        deadline = time.monotonic() + 60
        while self._screen.display[self._screen.cursor.y].rstrip() != line:
            assert time.monotonic() < deadline and self._read(), "\n".join(self.lines())

    def enter(self, keys):
        """Types at the prompt, and waits for the next one. The editor turns bracketed paste on for each."""
        self.wait_for(">")
        prompts, deadline = self.received.count(b"\x1b[?2004h"), time.monotonic() + 60
        self.type(keys)
        while self.received.count(b"\x1b[?2004h") == prompts:
            assert time.monotonic() < deadline and self._read(), "\n".join(self.lines())
        self.wait_for(">")

    def leave(self, keys):
        self.type(keys)
        while self.process.poll() is None and self._read():
            pass
        return self.process.wait(60)

    def _read(self):
        try:
            data = os.read(self._keyboard, 1 << 16) if select.select([self._keyboard], [], [], 0.05)[0] else b""
        except OSError:  # the program has ended
            return False
        self.received += data
        self._stream.feed(data)
        return True

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        os.close(self._keyboard)
