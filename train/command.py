"""What surrounds every training command."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Sequence

from configs.command import implementation, plain_errors
from configs.parse import parse
from infer.engine.api import keep_compiled_programs
from train.trainer import devices
from train.trainer.run_folder import RunFolder
from train.trainer.settings import Run


def start[T: Run](
    settings: type[T],
    name: str,
    arguments: Sequence[str] | None,
    run: Callable[[T, RunFolder], None],
) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    with plain_errors():
        command = parse(settings, name, arguments)
        folder = RunFolder(command.out_dir)
        if command.resume:  # A --config among the arguments comes later, and so wins.
            command = parse(settings, name, ["--config", str(folder.stored_settings()), *arguments])
        flags = {argument.partition("=")[0] for argument in arguments}
        if {"--steps", "--epochs"} <= flags:
            raise ValueError("choose one of --steps and --epochs")
        if "--steps" in flags:
            command = dataclasses.replace(command, epochs=None)
        command.check()
        with implementation(command.implementation):
            devices.connect(command.hosts)
            with folder.owned() if devices.is_first_host() else contextlib.nullcontext():
                devices.wait_for_hosts()
                folder.check(command)
                keep_compiled_programs()
                run(command, folder)
