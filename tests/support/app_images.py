"""An image with what a cache can get in the way of."""

import tarfile

from tests.support import images


def app_image(folder, tag, *changes, files=None):
    """uid 1000 owns its home and /own, and /workspace leads to /data. Returns the ID."""
    root = folder / "root"
    if not root.exists():
        images.add_busybox(root)
        for name in ("own", "data", "app", "scratch"):
            (root / name).mkdir()
        (root / "workspace").symlink_to("/data")
    images.write_files(root, {"file": "", **(files or {})})

    def owned(member):
        member.uid = member.gid = 1000 * (member.name in ("./home/app", "./own"))
        member.mtime = 0
        return member

    with tarfile.open(folder / "image.tar", "w") as archive:
        archive.add(root, ".", filter=owned)
    options = [f"--change={change}" for change in ("ENV PATH=/bin", *changes)]
    return images.docker("import", *options, folder / "image.tar", tag).split()[-1]
