"""Where kernels and tuning records are kept."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

PACKAGE = Path(__file__).parent.parent
SHIPPED_LOGS = PACKAGE / "tuning_logs"


def cache_folder() -> Path:
    chosen = os.environ.get("TVM_ATTN_CACHE")
    return (
        Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("tvm-attn")
    )


def kernel_folder() -> Path:
    return cache_folder() / "kernels"


def write_whole(path: Path, content: bytes) -> None:
    """Writes by a rename, so that no reader ever finds a part of the file, even after a kill."""
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def user_logs() -> Path:
    return cache_folder() / "tuning_logs"


@contextmanager
def explaining_noexec(folder: Path, setting: str) -> Iterator[None]:
    """Adds advice to a failure to load code from `folder`, which the variable `setting` chooses."""
    try:
        yield
    except OSError as error:
        if not folder.exists() or not os.statvfs(folder).f_flag & os.ST_NOEXEC:
            raise
        raise OSError(
            f"cannot run code from {folder}, because its file system is mounted noexec; "
            f"set {setting} to a writable folder on another one ({error})"
        ) from None
