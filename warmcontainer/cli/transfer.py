"""`cache export`, `import`, `push` and `pull`."""

from typing import Annotated

import typer

from warmcontainer.arguments.run_args import Flag
from warmcontainer.cli.docker_style import IncludePrivate, Sign, WarmName
from warmcontainer.cli.messages import say
from warmcontainer.prepare.setup import Setup

ImageName = Annotated[
    str, typer.Argument(metavar="IMAGE", help="Name the image whose cache it is.")
]


def export(
    image: Annotated[str, typer.Argument(metavar="IMAGE", help="Name an image or a cache.")],
    output: Annotated[
        str,
        typer.Option("--output", "-o", metavar="FILE", help="Name the archive, or - for a pipe."),
    ],
    include_private: IncludePrivate = False,
) -> None:
    """Write a cache to one compressed archive."""
    from warmcontainer.transfer import export_archive as command

    command.export(_setup(image, include_private=include_private), image, output, say)


def import_(
    file: Annotated[str, typer.Argument(metavar="FILE", help="Name the archive, or - for a pipe.")],
) -> None:
    """Merge an exported cache into the store. A cache is code: import only what you trust."""
    from warmcontainer.transfer.import_archive import import_archive

    import_archive(_setup(""), file, say)


def push(
    image: ImageName,
    repository: Annotated[
        str,
        typer.Argument(metavar="REPOSITORY", help="Push here, as to registry.example.com/caches."),
    ],
    warm_name: WarmName = None,
    include_private: IncludePrivate = False,
    sign: Sign = None,
) -> None:
    """Add this host's cache to a registry, and print the references of its images."""
    from warmcontainer.transfer.push import push as push_cache

    setup = _setup(image, warm_name, include_private=include_private, sign=sign)
    for reference in push_cache(setup, image, repository, say):
        print(reference, flush=True)


def pull(
    image: ImageName,
    repository: Annotated[
        str, typer.Argument(metavar="REPOSITORY", help="Add @sha256:... to pin one cache image.")
    ],
    warm_name: WarmName = None,
) -> None:
    """Merge the cache that fits this host from a registry. Trust it as you trust the image."""
    from warmcontainer.transfer import pull_images
    from warmcontainer.transfer.cache_access import Wanted

    setup = _setup(image, warm_name).open()
    say(pull_images.pull(setup, Wanted.here(setup, image), repository).said)


def _setup(
    image: str, name: str | None = None, *, include_private: bool = False, sign: str | None = None
) -> Setup:
    """Load the setup, with these options as flags."""
    flags = [] if name is None else [Flag("--warm-name", name)]
    flags += [Flag("--include-private", None)] if include_private else []
    flags += [] if sign is None else [Flag("--sign", sign)]
    return Setup.load(image, flags)


def register(app: typer.Typer) -> None:
    """Add the four commands to `cache`."""
    for command in (export, import_, push, pull):
        app.command(command.__name__.rstrip("_"))(command)
