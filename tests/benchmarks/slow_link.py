"""A loopback relay before a loopback server, which all connections share as they would a cable."""

import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress


class _Direction:
    def __init__(self, rate):
        self._rate, self._free_at, self._lock = rate, 0.0, threading.Lock()

    def carry(self, source, target):
        with suppress(OSError):
            while data := source.recv(256 << 10):
                with self._lock:
                    self._free_at = max(self._free_at, time.monotonic()) + len(data) / self._rate
                    arrival = self._free_at
                time.sleep(max(0, arrival - time.monotonic()))
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)


@contextmanager
def slow_link(port, rate):
    """Yield an endpoint that carries `rate` bytes a second to `port`, and as many back."""
    up, down = _Direction(rate), _Direction(rate)

    def relay(client, *_):
        with socket.create_connection(("127.0.0.1", port)) as server:
            for end in client, server:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=up.carry, args=(client, server), daemon=True).start()
            down.carry(server, client)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), relay) as link:
        link.daemon_threads = True
        link.socket.listen(128)
        threading.Thread(target=link.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{link.server_address[1]}"
        finally:
            link.shutdown()
