"""Writing a file whole or not at all."""

import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Writes `data` beside `path`, and renames it. A file that is replaced keeps its permissions."""
    target = Path(path)
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    old = target.stat() if target.exists() else None
    # Whoever opens a file keeps access after a chmod. So the group gets none until it is the old file's group.
    mode = old.st_mode & (stat.S_IRWXU | stat.S_IRWXO) if old else 0o666
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if old and os.name == "posix":
                with suppress(OSError):  # this user is not in that group, or the file system has no permissions
                    os.fchown(file.fileno(), old.st_uid if os.geteuid() == 0 else -1, old.st_gid)
                    shutil.copystat(target, partial)  # with its access control list
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
