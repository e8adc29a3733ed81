"""Docker's own options, which stand before its command. The `docker` stand-in has no time for
more than this file, so it imports nothing."""

ENGINE_VARIABLES = {
    "-H": "DOCKER_HOST",
    "--host": "DOCKER_HOST",
    "-c": "DOCKER_CONTEXT",
    "--context": "DOCKER_CONTEXT",
    "--config": "DOCKER_CONFIG",
}
"""The options that choose the engine, each with the variable that has the same effect."""
VALUED = (*ENGINE_VARIABLES, "-l", "--log-level", "--tlscacert", "--tlscert", "--tlskey")
SWITCHES = ("-D", "--debug", "--tls", "--tlsverify")


def split(words: list[str]) -> tuple[list[tuple[str, str | None]], list[str]]:
    """Return the name and value of each leading option, and the words from the command on."""
    options: list[tuple[str, str | None]] = []
    while words:
        name, equals, value = words[0].partition("=")
        if name[:2] in VALUED and len(name) > 2:  # As in `-Hssh://host`.
            name, equals, value = name[:2], "=", words[0][2:]
        if name in SWITCHES or (name in VALUED and equals):
            options.append((name, value if equals else None))
            words = words[1:]
        elif name in VALUED and words[1:]:
            options.append((name, words[1]))
            words = words[2:]
        else:
            break
    return options, words
