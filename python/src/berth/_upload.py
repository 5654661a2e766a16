"""Packs the working folder, less what git ignores."""

import gzip
import io
import os
import subprocess
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

from berth._errors import BerthError
from berth._gateway import ATTACHMENT_BYTES

UNPACKED_BYTES = 1 << 30
FILES = 100_000


def _git(folder: Path, *arguments: str) -> bytes:
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=False)
    except FileNotFoundError as error:
        raise BerthError("upload needs git, to find what it ignores") from error
    if done.returncode != 0:
        raise BerthError(f"upload: git failed in {folder}: {os.fsdecode(done.stderr).strip()}")
    return done.stdout


def _files_in(folder: Path) -> Iterator[Path]:
    listing = ("ls-files", "-z", "--cached", "--others", "--exclude-standard")
    if any((parent / ".git").exists() for parent in (folder, *folder.parents)):
        names = _git(folder, *listing)
    else:
        with tempfile.TemporaryDirectory() as repository:
            _git(folder, "init", "--bare", repository)
            names = _git(folder, f"--git-dir={repository}", "--work-tree=.", *listing)
    for name in sorted(set(names.split(b"\0")[:-1])):
        path = folder / os.fsdecode(name)
        if path.is_symlink() or path.is_file():
            yield path
        elif (path / ".git").exists():
            yield from _files_in(path)


def _too_large(limit: str) -> BerthError:
    return BerthError(
        f"upload: this folder holds more than {limit}; name what the job does not need in .gitignore"
    )


class _BoundedBuffer(io.BytesIO):
    def write(self, data: object) -> int:
        if self.tell() > ATTACHMENT_BYTES:
            raise _too_large(f"{ATTACHMENT_BYTES >> 20} MiB when compressed")
        return super().write(data)  # type: ignore[arg-type]


def archive(folder: Path) -> bytes:
    """A gzipped tar archive. An unchanged folder gives the same bytes, which are stored once."""
    files = list(_files_in(folder))
    if len(files) > FILES:
        raise _too_large(f"{FILES} files")
    if sum(path.lstat().st_size for path in files) > UNPACKED_BYTES:
        raise _too_large(f"{UNPACKED_BYTES >> 30} GiB")
    buffer = _BoundedBuffer()
    with (
        gzip.GzipFile(fileobj=buffer, mode="wb", compresslevel=1, mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w") as tar,
    ):
        for path in files:
            tar.add(path, path.relative_to(folder))
    return buffer.getvalue()
