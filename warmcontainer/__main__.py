"""The entry point. A `run` that repeats an earlier one ends here, with almost nothing loaded."""

import sys


def main() -> None:
    """Hand over to Docker, replay an earlier run, or else load the full command line."""
    if sys.argv[1:2] == ["docker"]:
        del sys.argv[0]
    if is_docker := sys.argv[0].rpartition("/")[2] == "docker":
        from warmcontainer.launch.stand_in import hand_over_unless_ours

        hand_over_unless_ours(sys.argv[1:])
    if sys.argv[1:2] == ["run"]:
        from warmcontainer.launch.replay import replay

        replay(sys.argv[1:])
    from warmcontainer.cli.dispatch import dispatch

    dispatch(is_docker)


if __name__ == "__main__":
    main()
