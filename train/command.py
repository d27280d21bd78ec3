"""What surrounds every training command."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Sequence

from configs.command import implementation, note, plain_errors
from configs.parse import parse
from infer.engine.api import keep_compiled_programs
from train.trainer import curves, devices
from train.trainer.run_folder import RunFolder
from train.trainer.settings import Run
from train.upgrade import upgrade


def start[T: Run](
    settings: type[T],
    name: str,
    arguments: Sequence[str] | None,
    run: Callable[[T, RunFolder], None],
) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    with plain_errors():
        command = _settled(settings, name, arguments)
        if command.curves:
            curves.library(command)  # A missing one should cost no loading.
        folder = RunFolder(command.out_dir)
        with implementation(command.implementation):
            devices.connect(command.hosts)
            with folder.owned() if devices.is_first_host() else contextlib.nullcontext():
                devices.wait_for_hosts()
                folder.check(command)
                keep_compiled_programs()
                if command.resume and upgrade(command, folder):
                    command = _settled(settings, name, arguments)
                if (unused := command.unused()) and devices.is_first_host():
                    note(f"These settings have no effect here: {', '.join(unused)}")
                run(command, folder)


def _settled[T: Run](settings: type[T], name: str, arguments: Sequence[str]) -> T:
    """Returns the checked settings, over the stored ones or else the defaults that fit them."""
    # With a default of 0, `given.steps` says whether a flag or the config set the steps.
    given = parse(settings, name, arguments, defaults=[{"steps": 0}])
    under = RunFolder(given.out_dir).stored_settings() if given.resume else given.fitting_defaults()
    command = parse(settings, name, arguments, defaults=[under])
    flags = {argument.partition("=")[0] for argument in arguments}
    if {"--steps", "--epochs"} <= flags:
        raise ValueError("choose one of --steps and --epochs")
    if "--steps" in flags or (given.steps and given.epochs is None):
        command = dataclasses.replace(command, epochs=None)
    command.check()
    return command
