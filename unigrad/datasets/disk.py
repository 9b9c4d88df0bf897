"""Writes that outlast the machine's death."""

import errno
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def replace(path: Path, content: Any) -> None:
    """The file has its old content or the new, never a part. The new stays once its folder is synced."""
    partial = path.with_name(f"{path.name}.partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def make_folder(path: Path) -> list[Path]:
    """Returns the folders that got a new entry."""
    changed = [folder.parent for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)
    return changed


def sync_folders(folders: Iterable[Path]) -> None:
    for folder in folders if os.name == "posix" else ():
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems sync only files.
                raise
        finally:
            os.close(descriptor)
