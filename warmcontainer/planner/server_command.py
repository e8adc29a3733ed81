"""Tell whether a command line runs vLLM's or SGLang's own server, and no program of the user's.

A program of the user's can load remote model code, and nothing on the line would show that.
"""

import itertools
import posixpath
import re
import shlex
from collections.abc import Iterator, Sequence

# The script is the entrypoint of vLLM's own image for other users than root.
_SERVERS = ("vllm", "sglang", "vllm-nonroot-entrypoint.sh")
_SERVER_MODULE = re.compile(r"(-[uBOsE] )*-m ?(vllm|sglang)\b")
_SHELLS = ("sh", "bash", "dash", "ash")
# These run the rest of their line.
_WRAPPERS = ("exec", "env", "tini", "dumb-init", "nvidia_entrypoint.sh")
# A shell's own words, before a command or after the last one.
_KEYWORDS = ("if", "then", "elif", "else", "fi", "while", "until", "do", "done", "!", "{", "}")
# These start no other program. `sleep` is not among them, because it waits for a `docker exec`.
_UTILITIES = (
    *("cd", "export", "set", "ulimit", "umask", "true", "echo", "printf", "printenv", "test"),
    *("cat", "ls", "mkdir", "cp", "rm", "touch", "chmod", "nvidia-smi"),
    *("[", "[[", ":", "false", "exit", "for", "unset"),
)
_SEPARATORS = ";&|()\n"


def users_program(argv: Sequence[str]) -> str:
    """Return the first program on the line that is neither a server nor a utility, if any."""
    for words in commands(argv):
        name = posixpath.basename(words[0])
        is_module = name.startswith("python") and _SERVER_MODULE.match(" ".join(words[1:]))
        if not is_module and name not in (*_SERVERS, *_UTILITIES):
            return name
    return ""


def commands(argv: Sequence[str]) -> Iterator[list[str]]:
    """Yield the words of each command on a line, also in a shell's script, without wrappers."""
    words = list(itertools.dropwhile(_is_preamble, argv))
    if words and posixpath.basename(words[0]) in _SHELLS:
        for flag, script in itertools.pairwise(words):
            if re.fullmatch("-[a-z]*c", flag):
                yield from itertools.chain.from_iterable(map(commands, _commands_in(script)))
                return
    if words:
        yield words


def without_interpreter(words: Sequence[str]) -> list[str]:
    """Return a command from the name of its program, module or script on."""
    if posixpath.basename(words[0]).startswith("python"):
        words = list(itertools.dropwhile(lambda word: word.startswith("-"), words[1:]))
    return [*map(posixpath.basename, words[:1]), *words[1:]]


def _is_preamble(word: str) -> bool:
    """Return whether the word is a keyword, a wrapper, one of its options, or an assignment."""
    is_wrapper = posixpath.basename(word) in _WRAPPERS
    return is_wrapper or word in _KEYWORDS or bool(re.match(r"-|\w+=", word))


def _commands_in(script: str) -> Iterator[list[str]]:
    """Yield the words of each simple command of a shell script."""
    text = re.sub(r"\\\n|>&\d|&>", " ", script)  # Neither of these ends a command.
    lexer = shlex.shlex(text, posix=True, punctuation_chars=_SEPARATORS)
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    try:
        words = list(lexer)
    except ValueError:
        words = ["a shell script"]
    for is_separator, group in itertools.groupby(words, lambda word: not word.strip(_SEPARATORS)):
        if not is_separator:
            yield list(group)
