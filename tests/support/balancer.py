"""A load balancer on loopback: each connection goes to the next server that accepts it."""

import contextlib
import itertools
import socket
import threading
from urllib.parse import urlsplit


class Balancer:
    def __init__(self, endpoints, watch=lambda server, uploaded: None):
        """`watch` is told a server's number, and what one connection has sent to it so far."""
        self._servers = [(url.hostname, url.port) for url in map(urlsplit, endpoints)]
        self._watch = watch
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
        self.endpoint = f"http://127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            for turn in itertools.count():
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(client, turn), daemon=True).start()

    def _serve(self, client, turn):
        with client:
            for step in range(len(self._servers)):
                number = (turn + step) % len(self._servers)
                with contextlib.suppress(OSError):
                    with socket.create_connection(self._servers[number]) as server:
                        back = threading.Thread(
                            target=self._pump, args=(server, client), daemon=True
                        )
                        back.start()
                        self._pump(client, server, number)
                        back.join()
                    return

    def _pump(self, source, sink, server=None):
        moved = 0
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 18):
                moved += len(data)
                if server is not None:
                    self._watch(server, moved)
                sink.sendall(data)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
