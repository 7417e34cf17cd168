"""Unpacks an uploaded archive. Every entry goes through `Tree`, so none can land outside it or pass through a link."""

import lzma
import os
import posixpath
import shutil
import stat
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any, NamedTuple, cast

from broker.config.limits import SandboxConfig
from broker.workspaces.history import UploadedHistory
from broker.workspaces.tree import MAX_PATH_CHARS, PathError, Tree, in_git
from broker.workspaces.uploads import UNREADABLE

MAX_HEADER_BYTES = 2**20
# From the zip format's specification.
UTF8_FLAG, UNICODE_PATH_FIELD = 0x800, 0x7075
DOS, UNIX, MACOS = 0, 3, 19
_DAMAGE = (
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    OSError,
    ValueError,
    RuntimeError,
)


class Entry(NamedTuple):
    path: str
    mode: int
    size: int = 0
    content: IO[bytes] | None = None
    target: str = ""


def unpack(file: IO[bytes], tree: Tree, limits: SandboxConfig) -> None:
    """Blocks. Raises `PathError`."""
    room, history = limits.max_workspace_mb * 2**20, UploadedHistory()
    try:
        is_zip = file.read(4) in (b"PK\3\4", b"PK\5\6")
        file.seek(0)
        entries = _zipped(file) if is_zip else _tarred(file)
        for count, entry in enumerate(entries, 1):
            if count > limits.max_workspace_files:
                raise PathError(f"It has over {limits.max_workspace_files} entries (sandbox.max_workspace_files).")
            if (room := room - entry.size) < 0:
                raise PathError(f"It unpacks to over {limits.max_workspace_mb} MB (sandbox.max_workspace_mb).")
            if not in_git(entry.path) or (entry.content and history.takes(posixpath.normpath(entry.path))):
                _write(tree, entry)
        history.finish(tree)
    except PathError as error:
        raise PathError(f"The archive is refused. {error}") from None
    except (*_DAMAGE, KeyError):
        raise PathError(UNREADABLE) from None


def _write(tree: Tree, entry: Entry) -> None:
    if stat.S_ISDIR(entry.mode):
        tree.make_folder(entry.path)
    elif stat.S_ISLNK(entry.mode):
        tree.make_link(entry.path, entry.target)
    elif entry.content is None:
        raise PathError(f"{entry.path!r} is not a file, a folder or a link.")
    else:
        with entry.content, tree.open(entry.path, write=True) as file:
            shutil.copyfileobj(entry.content, file)
            os.fchmod(file.fileno(), 0o755 if entry.mode & 0o100 else 0o644)


def _zipped(file: IO[bytes]) -> Iterator[Entry]:
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            # Some Windows tools write their own separator.
            path = _name(member).replace("\\", "/") if member.create_system == DOS else _name(member)
            mode = member.external_attr >> 16
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise PathError("A zip file must use the usual compression, deflate.")
            if path.startswith("__MACOSX/"):
                continue
            if path.endswith("/"):
                yield Entry(path, stat.S_IFDIR)
            elif stat.S_ISLNK(mode):
                yield Entry(path, mode, target=os.fsdecode(archive.open(member).read(MAX_PATH_CHARS)))
            else:
                yield Entry(path, stat.S_IFREG | mode & 0o777, member.file_size, archive.open(member))


def _name(member: zipfile.ZipInfo) -> str:
    """zipfile reads a name that is not marked as UTF-8 in DOS's code page, but `zip` writes it as it is on disk."""
    if member.flag_bits & UTF8_FLAG:
        return member.filename
    stored, extra, at = member.orig_filename.encode("cp437"), member.extra, 0
    while at + 4 <= len(extra):
        field, size = struct.unpack_from("<HH", extra, at)
        # The checksum shows that no later tool has renamed the entry.
        if field == UNICODE_PATH_FIELD and extra.startswith(struct.pack("<BL", 1, zlib.crc32(stored)), at + 4):
            return extra[at + 9 : at + 4 + size].decode() or member.filename
        at += 4 + size
    return os.fsdecode(stored) if member.create_system in (UNIX, MACOS) else member.filename


class _Header(tarfile.TarInfo):
    """tarfile reads a long name or an extended header into memory, whatever size it claims."""

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        if not self.isreg() and self.size > MAX_HEADER_BYTES:
            raise PathError("One of its headers is over 1 MB.")
        return cast(Any, super())._proc_member(archive)


def _tarred(file: IO[bytes]) -> Iterator[Entry]:
    with tarfile.open(fileobj=file, tarinfo=_Header) as archive:
        for member in archive:
            member.pax_headers = {}
            if member.isdir() or member.issym():
                yield Entry(member.name, stat.S_IFDIR if member.isdir() else stat.S_IFLNK, target=member.linkname)
                continue
            content = archive.extractfile(member)
            # A hard link states no size of its own.
            size = cast(Any, content).raw.size if content else 0
            yield Entry(member.name, stat.S_IFREG | member.mode & 0o777, size, content)
