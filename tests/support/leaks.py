"""Search what has left a host for planted text."""

import contextlib
import gzip
import subprocess
import zlib

import zstandard


def holds(data, text):
    """Whether the bytes hold the text, also inside a gzip or zlib stream at a tar block's start."""
    if text.encode() in data:
        return True
    for start in range(0, len(data), 512):
        if data[start : start + 2] in (b"\x1f\x8b", b"\x78\x9c"):
            with contextlib.suppress(zlib.error):
                if text.encode() in zlib.decompressobj(47).decompress(data[start:]):
                    return True
    return False


def exported(wc, image, *options):
    """The tar stream of an export, or nothing if there was nothing to export."""
    done = wc("cache", "export", image, "-o", "-", *options, status=None, text=False)
    assert done.returncode == 0 or b"nothing to export" in done.stderr or b"no cache" in done.stderr
    return zstandard.ZstdDecompressor().decompressobj().decompress(done.stdout)


def pushed(folder):
    """Every blob in a registry's folder, unpacked."""
    blobs = (path.read_bytes() for path in folder.rglob("data") if path.is_file())
    unpacked = (gzip.decompress(blob) if blob[:2] == b"\x1f\x8b" else blob for blob in blobs)
    return b"".join(blob + bytes(-len(blob) % 512) for blob in unpacked)


def baked(image):
    line = ["docker", "run", "--rm", "--network=none", "--user=0", "--entrypoint=tar", image]
    return subprocess.run([*line, "-c", "/var/cache"], capture_output=True).stdout
