"""The files of one run. One process owns them, and none goes before its replacement is saved."""

import contextlib
import dataclasses
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from configs.parse import dump
from train.trainer.settings import Run

# These settings may be paths.
_INPUTS = (
    *(("data", key) for key in ("path", "validation_path", "dataset", "tokenizer")),
    ("model", "pretrained"),
    ("dpo", "reference"),
)
_LATE_WRITE_SECONDS = 10


class RunFolder:
    def __init__(self, out_dir: str) -> None:
        self.path = Path(out_dir).expanduser()
        self.settings = self.path / "run.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self.plot = self.path / "loss.png"
        self.events = self.path / "tensorboard-events"
        self._partial = self.path / ".partial"
        # An overwritten run waits in the first. It has the second name while files move in or out.
        self._previous = self.path / ".previous"
        self._moving = self.path / ".moving"

    @property
    def own(self) -> list[Path]:
        results = self.metrics, self.checkpoints, self.model, self.plot, self.events
        return [self.settings, *results, self._partial]

    def holds(self, path: Path) -> bool:
        return any(path.resolve().is_relative_to(each.resolve()) for each in self.own)

    @contextlib.contextmanager
    def owned(self) -> Iterator[None]:
        """Locks the folder. The system frees the lock when the process ends, however it does."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise ValueError(f"another process is training in {self.path}") from None
        with lock:
            self._bring_back_previous()
            try:
                yield
            finally:
                self._bring_back_previous()
                if not any(path.exists() for path in self.own):  # No run was started.
                    (self.path / ".lock").unlink(missing_ok=True)

    def stored_settings(self) -> Path:
        """Returns the settings file of the run that `owned` will leave here."""
        for folder in self._previous, self._moving, self.path:
            if (folder / self.settings.name).exists():
                return folder / self.settings.name
        raise ValueError(f"{self.path} holds no run to resume")

    def check(self, run: Run) -> None:
        saved = any(each.name.isdecimal() for each in self.checkpoints.glob("*"))
        if run.resume and self.model.exists() and not saved:
            raise ValueError(
                f"{self.path} has a model but no checkpoint, so --resume would start at step 0 and "
                "replace it: train in another --out_dir"
            )
        if not (run.resume or run.overwrite) and (found := [p for p in self.own if p.exists()]):
            raise ValueError(f"{found[0]} exists: pass --resume, --overwrite or another --out_dir")

    def set_aside(self) -> None:
        """Makes room for a new run. Unless `forget_previous` follows, the old one comes back."""
        if found := [path for path in self.own if path.exists()]:
            self._moving.mkdir()
            for path in found:
                path.rename(self._moving / path.name)
            self._moving.rename(self._previous)

    def forget_previous(self) -> None:
        if self._previous.exists():
            _remove(self._previous.rename(self._partial))

    def record(self, run: Run) -> None:
        """Writes the settings as a config file, less those that belong to one invocation."""
        passing = "out_dir", "resume", "overwrite", "hosts"
        values = {
            key: value for key, value in dataclasses.asdict(run).items() if key not in passing
        }
        for section, key in _INPUTS:  # Absolute paths let it resume from any working folder.
            name = values.get(section, {}).get(key)
            if name and (key, name.lower()) != ("tokenizer", "char") and Path(name).exists():
                values[section][key] = str(Path(name).absolute())
        self.replace(
            self.path, lambda folder: (folder / self.settings.name).write_text(dump(values))
        )

    def replace(self, folder: Path, write: Callable[[Path], object]) -> None:
        """Lets `write` fill a spare folder, so that a kill leaves no file of `folder` half done."""
        _remove(self._partial)
        self._partial.mkdir(parents=True)
        try:
            write(self._partial)
            folder.mkdir(exist_ok=True)
            for file in self._partial.iterdir():
                if file.is_dir():
                    _remove(folder / file.name)
                file.replace(folder / file.name)
        finally:
            _remove(self._partial)

    def _bring_back_previous(self) -> None:
        """Puts back a run that was set aside, in place of the files of its successor.

        After a failed save, the writes that Orbax abandons go on for a moment. They refill
        `checkpoints` while it is being removed, so this tries again until they have ended.
        """
        deadline = time.monotonic() + _LATE_WRITE_SECONDS
        while time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                return self._move_back()
            time.sleep(0.05)
        self._move_back()

    def _move_back(self) -> None:
        if self._previous.exists():
            for path in self.own:
                _remove(path)
            self._previous.rename(self._moving)
        if self._moving.exists():
            for path in self._moving.iterdir():
                if path.name == self.checkpoints.name:
                    _remove(self.checkpoints)  # Only a late write can have made this.
                path.rename(self.path / path.name)
            self._moving.rmdir()


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
