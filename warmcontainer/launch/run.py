"""`warmcontainer run`: add the caches to a `docker run` line, then become that command."""

import contextlib
import os
import shlex
import sys
import time
from collections.abc import Callable, Sequence

from warmcontainer.config import settings as settings_table
from warmcontainer.config.settings import Settings, read_switch
from warmcontainer.engine import endpoint, env_files
from warmcontainer.engine.endpoint import Endpoint
from warmcontainer.errors import UsageError, in_words
from warmcontainer.launch import replay_recipe
from warmcontainer.launch.before_start import ready_to_start, start_publisher
from warmcontainer.planner.records import THROWAWAY_OPTIONS
from warmcontainer.planner.run_args import Flag, RunArgs
from warmcontainer.prepare.plan_container import Planned, plan_for_args
from warmcontainer.prepare.ready_cache import report
from warmcontainer.prepare.setup import Setup
from warmcontainer.system import processes, trace
from warmcontainer.text.reporter import Reporter
from warmcontainer.workload.warm_up import cli_runner


class Run:
    def __init__(
        self,
        args: RunArgs,
        cli_options: Sequence[str],
        render: Callable[[str], bytes],
        verb: str = "run",
    ) -> None:
        """`cli_options` are Docker's own, from before `run`. `render` gives a message's line."""
        self.args = self.typed = args
        self.cli_options, self.verb = cli_options, verb
        self._render, self._said = render, b""
        self.began = time.time()
        self.dry = _switch(args, "--warm-dry-run")
        self.throwaway = _switch(args, "--warm-cold")
        self.settings = Settings(settings_table.flag_layers(args.own))
        inform = Reporter(lambda text: None if self.settings.quiet else self._write(text))
        self.say = Reporter(inform, Reporter(self._write).warn)

    def _write(self, text: str) -> None:
        self._said += self._render(text)
        with contextlib.suppress(OSError):  # A closed stderr must not stop a run.
            os.write(2, self._render(text))

    def start(self) -> None:
        """Returns only from a dry run."""
        self._refuse_what_the_sdk_cannot_do()
        with contextlib.ExitStack() as held:
            try:
                added = self._additions(held)
            except Exception as error:
                trace.failure(error)
                # Whatever went wrong, even a fault of ours, the user's container must still run.
                if self.settings.strict:
                    raise
                self.say.warn(f"running without a cache: {in_words(error)}")
                held.close()
                added = []
            self._launch(added)

    def _additions(self, held: contextlib.ExitStack) -> list[str]:
        from_environment = settings_table.environment_layers(os.environ)
        self.settings = Settings([*self.settings.layers, *from_environment])
        if self.args.understood and not self.args.image:
            return []  # Docker's own complaint says it best.
        if self.args.understood:
            self.args = env_files.rereadable(self.args)
        setup = Setup.load(self.args.image, self.args.own, dry=self.dry)
        self.settings = setup.settings
        setup.engine.endpoint = self._with_options(setup.engine.endpoint)
        planned = plan_for_args(setup.open(), self.args, scans=False)
        if self.args.last("--pull") == "always" and not self.dry:
            self.args = self.args.with_flags([*self.args.flags, Flag("--pull", "missing")])
        if not self.dry and not self.throwaway:
            return self._cache_flags(planned, held)
        report(planned, self.say, every=self.dry)
        if not planned.facts.image.id:
            self.say(f"{self.args.image} is not pulled yet, so the real line may differ")
        planned = planned.strictly()
        return self._throwaway_flags(planned) if self.throwaway else planned.docker_flags()

    def _cache_flags(self, planned: Planned, held: contextlib.ExitStack) -> list[str]:
        args, detached = self.args, self.args.is_on("--detach") or self.verb == "create"
        ready = held.enter_context(
            ready_to_start(
                planned,
                cli_runner(args, self.say),
                self.say,
                detached=detached,
                later=self.verb == "create",
            )
        )
        flags = ready.planned.docker_flags()
        if label := start_publisher(ready.planned, self.say):
            return flags + label
        # A recipe cannot repeat a pull, a pipe or a look at other containers.
        if args == self.typed and sys.argv[1:2] == ["run"] and not args.values("--volumes-from"):
            command = self._cli().command("run", *args.words(flags))
            replay_recipe.record(ready, args, sys.argv[1:], command, self._said, self.began)
        return flags

    def _throwaway_flags(self, planned: Planned) -> list[str]:
        """Memory that ends with the container, so nothing is left however that happens."""
        skipped = "; the warm-up is skipped" if self.settings.warm_up else ""
        self.say(f"cold: --warm-cold gives an empty throwaway cache{skipped}")
        paths = [
            *(slot.path for slot in planned.plan.slots if not slot.hook),
            *planned.plan.throwaway,
        ]
        mounts = [f"--tmpfs={path}:{THROWAWAY_OPTIONS}" for path in paths]
        return mounts + planned.environment_flags()

    def _with_options(self, found: Endpoint) -> Endpoint:
        return found._replace(cli=(*found.cli, *self.cli_options)) if found.cli else found

    def _cli(self) -> Endpoint:
        return self._with_options(Endpoint("", endpoint.find_cli(self.settings.engine)))

    def _refuse_what_the_sdk_cannot_do(self) -> None:
        if not self._cli().cli:
            if self.verb != "run":
                raise UsageError(f"{self.verb} needs the docker CLI", fix="install it")
            from warmcontainer.engine.sdk_arguments import refuse_unsupported

            refuse_unsupported(self.args)

    def _launch(self, added: Sequence[str]) -> None:
        words = [self.verb, *self.args.words(added)]
        if self.dry:
            program = os.path.basename(next(iter(self._cli().cli), "docker"))
            os.write(1, os.fsencode(shlex.join([program, *self.cli_options, *words]) + "\n"))
        else:
            processes.become(self._cli().command(*words))


def _switch(args: RunArgs, name: str) -> bool:
    values = [flag.value for flag in args.own if flag.name == name]
    try:
        return bool(values) and (values[-1] is None or read_switch(values[-1]))
    except ValueError as error:
        raise UsageError(f"{name}: {error}", fix=f"write just {name}") from error
