"""Sign cache images, and check their signatures, with the `cosign` program and a key pair."""

import subprocess

from warmcontainer.config.settings import Settings
from warmcontainer.errors import WarmcontainerError
from warmcontainer.system import processes

_TIMEOUT_S = 120
_BUNDLE = "--new-bundle-format"
_FIX = "check the key, COSIGN_PASSWORD and `docker login`"


class SigningError(WarmcontainerError):
    """cosign is missing, or could not do its work."""


class Unsigned(SigningError):
    """An image has no valid signature of the trusted key."""


class Signer:
    """The `sign` and `signed_by` settings. With neither, it does nothing."""

    def __init__(self, settings: Settings) -> None:
        self._private_key, self._public_key = settings.sign, settings.signed_by
        # Whoever signs must not merge what others have pushed unsigned, and so vouch for it.
        self.trusted = self._public_key or self._private_key
        self._program = processes.find_program("cosign") or ""
        if self.trusted and not self._program:
            raise SigningError(
                "`sign` and `signed_by` need cosign, which is not on PATH",
                fix="install cosign 2 or later",
            )

    @property
    def signs(self) -> bool:
        return bool(self._private_key)

    def sign(self, reference: str) -> None:
        """Sign an image, which is named by its digest. Nothing goes to a public log."""
        if self.signs:
            flags = [f"--key={self._private_key}", "--tlog-upload=false", "--yes"]
            # cosign 3 would otherwise write a bundle, which most of cosign 2 cannot read.
            known = self._run("sign", "--help").stdout
            flags += [
                f"{flag}=false" for flag in ("--use-signing-config", _BUNDLE) if flag in known
            ]
            self._checked("sign", *flags, reference)

    def verify(self, reference: str) -> None:
        """Raise Unsigned unless the trusted key has signed the image, which is named by digest."""
        if not self.trusted:
            return
        key, text = self._public_key, ""
        if not key:
            key, text = "/dev/stdin", self._checked("public-key", f"--key={self._private_key}")
        words = ("verify", f"--key={key}", "--insecure-ignore-tlog", reference)
        done = self._run(*words, text=text)
        if done.returncode and any(
            self._run(*words, f"{_BUNDLE}={is_bundle}", text=text).returncode == 0
            for is_bundle in ("true", "false")  # Each version looks for its own format first.
        ):
            return
        said = _last_line(done.stderr)
        if done.returncode and "signature" not in said and "attestation" not in said:
            raise SigningError(f"cosign could not check {reference}: {said}", fix=_FIX)
        if done.returncode:
            raise Unsigned(
                f"{reference} has no valid signature of {self.trusted} ({said})",
                fix="push it with --sign and the matching key; if cosign 3 has signed it in its "
                "bundle format, that needs cosign 2.6 or later here",
            )

    def _checked(self, *words: str) -> str:
        done = self._run(*words)
        if done.returncode:
            raise SigningError(f"cosign {words[0]} failed: {_last_line(done.stderr)}", fix=_FIX)
        return done.stdout

    def _run(self, *words: str, text: str = "") -> "subprocess.CompletedProcess[str]":
        try:
            return subprocess.run(
                [self._program, *words],
                input=text,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_TIMEOUT_S,
            )
        except subprocess.TimeoutExpired as error:
            raise SigningError(f"cosign took over {_TIMEOUT_S} s", fix=_FIX) from error


def _last_line(text: str) -> str:
    return " ".join(text.rpartition("error during command execution:")[2].split())[:300]
