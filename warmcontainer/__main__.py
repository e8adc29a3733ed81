"""The entry point. A `run` that repeats an earlier one ends here, with almost nothing loaded."""

import sys


def main() -> None:
    if sys.argv[1:2] == ["run"]:
        from warmcontainer.launch.replay import replay

        replay(sys.argv[1:])
    from warmcontainer.cli.dispatch import dispatch

    dispatch()


if __name__ == "__main__":
    main()
