import io
import shutil
import struct
import subprocess
import zipfile
import zlib

import pytest

from broker.config.limits import SandboxConfig
from broker.workspaces.archive import unpack
from broker.workspaces.tree import Tree
from tests.support import need


def names_in(data, folder):
    folder.mkdir()
    unpack(io.BytesIO(data), Tree(folder), SandboxConfig())
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))


def zipped_without_the_utf8_flag(name, system, extra=b""):
    packed, member = io.BytesIO(), zipfile.ZipInfo("#" * len(name))
    member.create_system, member.extra = system, extra
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr(member, "")
    return packed.getvalue().replace(b"#" * len(name), name)


def unicode_path(name, stands_for):
    return struct.pack("<HHBL", 0x7075, 5 + len(name.encode()), 1, zlib.crc32(stands_for)) + name.encode()


def test_names_in_an_archive_that_zip_made_are_kept(tmp_path):
    need(not shutil.which("zip") and "Install zip.")
    (tmp_path / "in/日本").mkdir(parents=True)
    (tmp_path / "in/日本/résumé.txt").write_text("x")
    subprocess.run(["zip", "-qr", "../in.zip", "."], cwd=tmp_path / "in", check=True)
    assert names_in((tmp_path / "in.zip").read_bytes(), tmp_path / "out") == ["日本", "日本/résumé.txt"]


@pytest.mark.parametrize(
    ("stored", "system", "extra"),
    [
        ("résumé.txt".encode(), 3, b""),
        ("résumé.txt".encode(), 19, b""),
        ("résumé.txt".encode("cp437"), 0, b""),
        (b"r_sum_.txt", 0, unicode_path("résumé.txt", b"r_sum_.txt")),
        ("résumé.txt".encode("cp437"), 0, unicode_path("before.txt", b"renamed since")),
    ],
    ids=["unix", "macos", "windows", "unicode-field", "outdated-unicode-field"],
)
def test_a_name_is_read_as_the_system_that_made_the_archive_writes_it(tmp_path, stored, system, extra):
    assert names_in(zipped_without_the_utf8_flag(stored, system, extra), tmp_path / "out") == ["résumé.txt"]
