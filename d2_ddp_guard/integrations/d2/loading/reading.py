"""Lets a rank see which files its loader workers are reading, to name one that hangs or crashes."""

import os
import tempfile
from contextlib import suppress

from torch.utils.data import get_worker_info

_SLOT_BYTES = 1024
_FAILED_SLOT = 0


class Slate:
    """The writing end. It holds only a path, so it pickles into workers."""

    def __init__(self, path: str) -> None:
        self._path = path

    def now_reading(self, file_name: object) -> None:
        worker = get_worker_info()
        self._write(1 + (worker.id if worker else 0), file_name)

    def failed_on(self, file_name: object) -> None:
        self._write(_FAILED_SLOT, file_name)

    def _write(self, slot: int, file_name: object) -> None:
        text = str(file_name or "").encode(errors="surrogateescape")[-(_SLOT_BYTES - 1) :]
        with suppress(OSError):
            descriptor = os.open(self._path, os.O_WRONLY)
            try:
                os.pwrite(descriptor, text + b"\0", slot * _SLOT_BYTES)
            finally:
                os.close(descriptor)


class FilesBeingRead:
    """The rank's end: a file with no name, so that not even a kill leaves one behind."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self.slate = Slate(f"/proc/{os.getpid()}/fd/{self._file.fileno()}")

    def __call__(self) -> list[str]:
        """The file on which a mapper raised, or else those being read now."""
        if not hasattr(os, "pread"):
            return []
        data = os.pread(self._file.fileno(), 1024 * _SLOT_BYTES, 0)
        slots = [data[start : start + _SLOT_BYTES].partition(b"\0")[0] for start in range(0, len(data), _SLOT_BYTES)]
        failed = slots[_FAILED_SLOT : _FAILED_SLOT + 1]
        return [slot.decode(errors="surrogateescape") for slot in (failed if any(failed) else slots) if slot]

    def __del__(self) -> None:
        self._file.close()
