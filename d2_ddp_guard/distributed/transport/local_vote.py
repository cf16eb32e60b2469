"""Tells the few ranks of one machine whether all hold the same ballot, which is then its own tally.

gloo hands each collective to a thread, and that to another. Here the calling thread sends a few bytes itself.
"""

import os
import socket
import struct
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress

TOKEN_BYTES = 16
_CREDENTIALS = struct.Struct("3i")


class LocalVote:
    def __init__(self, connections: list[socket.socket], patience: float) -> None:
        self._connections = connections
        self._unheard: deque[socket.socket] = deque()
        for connection in connections:
            connection.setblocking(True)  # Python's own timeout would add a call to the kernel
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, int(1e6 * patience)))

    @classmethod
    def connect(
        cls, name: str, position: int, size: int, on_any_rank: Callable[[bool], bool], patience: float
    ) -> "LocalVote | None":
        """Collective. None on all ranks if one cannot reach the others, as from a container of its own."""
        connections: list[socket.socket] = []
        with _new_socket() as door, ExitStack() as unless_kept:

            def listen() -> None:
                door.bind(_address(name, position))
                door.listen(size)

            def call() -> None:
                for earlier in range(position):
                    connections.append(unless_kept.enter_context(_new_socket()))
                    connections[-1].connect(_address(name, earlier))

            def answer() -> None:
                connections.extend(unless_kept.enter_context(door.accept()[0]) for _ in range(position + 1, size))
                if not all(map(_is_this_user, connections)):
                    raise PermissionError

            if any(on_any_rank(_fails(stage)) for stage in (listen, call, answer)):
                return None
            local_vote = cls(connections, patience)
            weakref.finalize(local_vote, unless_kept.pop_all().close)
        return local_vote

    def is_unanimous(self, token: bytes, while_waiting: Callable[[], None]) -> bool:
        """Collective. A rank that is gone disagrees, so the vote that follows fails as any collective would."""
        for connection in self._connections:
            with suppress(ConnectionError):
                connection.send(token, socket.MSG_NOSIGNAL)
        self._unheard += self._connections  # after those of a call that an exception has cut short
        heard = {}
        while self._unheard:
            heard[self._unheard[0]] = _next_token(self._unheard[0], while_waiting)
            self._unheard.popleft()
        return set(heard.values()) == {token}


def _next_token(connection: socket.socket, while_waiting: Callable[[], None]) -> bytes:
    while True:
        try:
            return connection.recv(TOKEN_BYTES)
        except BlockingIOError:
            pass
        except ConnectionError:
            return b""
        while_waiting()


def _new_socket() -> socket.socket:
    """No stage of connecting waits, since the ranks vote between them."""
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)


def _address(name: str, position: int) -> str:
    """One that is no file, so not even a kill leaves it behind."""
    return f"\0d2-guard/{name}/{position}"


def _is_this_user(connection: socket.socket) -> bool:
    _, user, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return bool(user == os.geteuid())


def _fails(stage: Callable[[], None]) -> bool:
    with suppress(OSError):
        stage()
        return False
    return True
