"""Checks over Unix sockets whether the few ranks of a one-machine job all hold the same ballot.

If they do, that ballot is the result of the vote, and no collective is needed. This is faster than gloo, which passes
each collective through two other threads: here the calling thread sends a few bytes itself.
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
    """A Unix socket to each other rank. A receive times out after `patience` seconds, and is then retried."""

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
        """Connects every pair of ranks. All ranks must call it.

        Returns None on all ranks if one cannot reach the others, for example from a container of its own. `on_any_rank`
        is a collective that returns whether its argument is true on any rank.
        """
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
        """Sends `token` to all other ranks, and returns True if they all sent the same. All ranks must call it.

        A rank that has exited counts as disagreeing, so the full vote that follows fails as any collective would.
        """
        for connection in self._connections:
            with suppress(ConnectionError):
                connection.send(token, socket.MSG_NOSIGNAL)
        self._unheard += self._connections  # queued after any left unread by an interrupted call
        heard = {}
        while self._unheard:
            heard[self._unheard[0]] = _next_token(self._unheard[0], while_waiting)
            self._unheard.popleft()
        return set(heard.values()) == {token}


def _next_token(connection: socket.socket, while_waiting: Callable[[], None]) -> bytes:
    """Returns the next token, or b"" if the peer has exited. Calls `while_waiting` each time the receive times out."""
    while True:
        try:
            return connection.recv(TOKEN_BYTES)
        except BlockingIOError:
            pass
        except ConnectionError:
            return b""
        while_waiting()


def _new_socket() -> socket.socket:
    """Returns a non-blocking socket. No stage of connecting has to wait, since the ranks vote between the stages."""
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)


def _address(name: str, position: int) -> str:
    """Returns a socket address in Linux's abstract namespace.

    It is not a file, so even a kill leaves nothing behind.
    """
    return f"\0d2-guard/{name}/{position}"


def _is_this_user(connection: socket.socket) -> bool:
    _, user, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return bool(user == os.geteuid())


def _fails(stage: Callable[[], None]) -> bool:
    with suppress(OSError):
        stage()
        return False
    return True
