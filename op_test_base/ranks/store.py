"""The key-value store at which ranks meet. Paddle's own would listen on every network interface."""

from __future__ import annotations

import contextlib
import socketserver
import struct
import threading

HOST = "127.0.0.1"
# The protocol of Paddle's TCPStore client.
_ADD, _GET, _CHECK, _SET, _WAIT = range(5)
_STOP_WAIT, _READY, _NOT_READY = range(1, 4)


class Store(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self) -> None:
        super().__init__((HOST, 0), _Client)
        self.port = self.server_address[1]
        self.values: dict[bytes, bytes] = {}
        self.changed = threading.Condition()
        self.is_closed = False
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def close(self) -> None:
        with self.changed:
            self.is_closed = True
            self.changed.notify_all()
        self.shutdown()
        self.server_close()


class _Client(socketserver.StreamRequestHandler):
    server: Store
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with contextlib.suppress(struct.error, OSError):  # the rank has gone
            while not self.server.is_closed:
                self.wfile.write(self._answer(self._number("i"), self._bytes()))

    def _answer(self, command: int, key: bytes) -> bytes:
        store = self.server
        amount = self._number("q") if command == _ADD else 0
        value = self._bytes() if command == _SET else b""
        with store.changed:
            if command == _CHECK:
                return struct.pack("i", _READY if key in store.values else _NOT_READY)
            if command in (_GET, _WAIT):
                store.changed.wait_for(lambda: key in store.values or store.is_closed)
                value = store.values.get(key, b"")
                return (
                    struct.pack("N", len(value)) + value if command == _GET else struct.pack("i", _STOP_WAIT)
                )
            store.changed.notify_all()
            if command == _SET:
                store.values[key] = value
                return b""
            if command == _ADD:
                total = int(store.values.get(key, 0)) + amount
                store.values[key] = b"%d" % total
                return struct.pack("q", total)
        raise ConnectionAbortedError(f"unknown command {command}")

    def _number(self, code: str) -> int:
        return struct.unpack(code, self.rfile.read(struct.calcsize(code)))[0]

    def _bytes(self) -> bytes:
        return self.rfile.read(self._number("N"))
