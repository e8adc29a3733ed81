"""Look into wheels. Any other archive is named as unread, and so never as free of CUDA."""

import functools
import os
import re
import shutil
import tempfile
import zipfile
from typing import BinaryIO

from warmcontainer.binary.region import Region
from warmcontainer.planner.container import clean_path
from warmcontainer.scan.build_inventory import START_BYTES, Survey, is_worth_reading

UNREAD = "it is an archive"
MAX_MEMBER_BYTES = 8 << 30
_OTHER = re.compile(
    rb"\x1f\x8b|BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|!<arch>|\xed\xab\xee\xdb|.{257}ustar"
    rb"|hsqs|.{32}SIF_MAGIC",
    re.DOTALL,
)
_NESTED = (".whl", ".zip", ".tar", ".tar.gz", ".tar.zst")


def add_archive(survey: Survey, path: str, file: BinaryIO, start: bytes) -> None:
    """Survey a wheel's files, or note another archive as unread. Any other file is passed over."""
    if _OTHER.match(start):
        survey.add_unreadable(path, f"{UNREAD} of another kind than a wheel")
    elif start.startswith(b"PK") or path.lower().endswith((".whl", ".zip")):
        try:
            with zipfile.ZipFile(file) as archive:
                for member in archive.infolist():
                    _add_member(survey, path + clean_path(member.filename), archive, member)
        except Exception as error:  # Each of zipfile's decoders has errors of its own.
            survey.add_unreadable(path, f"{UNREAD} that cannot be unpacked ({error})")


def _add_member(
    survey: Survey, path: str, archive: zipfile.ZipFile, member: zipfile.ZipInfo
) -> None:
    """Survey one file of a wheel."""
    survey.add_name(path.removesuffix("/METADATA") if ".dist-info/" in path else path)
    if path.endswith(_NESTED):
        survey.add_unreadable(path, f"{UNREAD} inside an archive")
    with archive.open(member) as content:
        if not is_worth_reading(start := content.read(START_BYTES)):
            return
        if member.file_size > MAX_MEMBER_BYTES:
            raise ValueError(f"a file is larger than the limit of {MAX_MEMBER_BYTES >> 30} GiB")
        with tempfile.TemporaryFile() as spool:
            spool.write(start)
            shutil.copyfileobj(content, spool)
            spool.flush()
            pread = functools.partial(os.pread, spool.fileno())
            survey.add_binary(path, Region(pread, 0, member.file_size))
