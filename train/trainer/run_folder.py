"""The files of one run, and the rule that none is overwritten unasked."""

import dataclasses
import shutil
from collections.abc import Callable
from pathlib import Path

from configs.parse import dump
from train.trainer.settings import Run


class RunFolder:
    def __init__(self, out_dir: str) -> None:
        self.path = Path(out_dir).expanduser()
        self.settings, self.metrics = self.path / "run.yaml", self.path / "metrics.jsonl"
        self.checkpoints, self.model = self.path / "checkpoints", self.path / "model"
        self.plot, self._partial = self.path / "loss.png", self.path / ".partial"

    @property
    def own(self) -> list[Path]:
        return [self.settings, self.metrics, self.checkpoints, self.model, self.plot, self._partial]

    def check(self, run: Run) -> None:
        if run.resume and not self.settings.exists():
            raise ValueError(f"{self.path} holds no run to resume")
        if not (run.resume or run.overwrite) and (found := [p for p in self.own if p.exists()]):
            raise ValueError(f"{found[0]} exists: pass --resume, --overwrite or another --out_dir")

    def clear(self) -> None:
        for path in self.own:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)

    def record(self, run: Run) -> None:
        """Writes the settings as a config file, less those that belong to one invocation."""
        passing = "out_dir", "resume", "overwrite", "hosts"
        values = {
            key: value for key, value in dataclasses.asdict(run).items() if key not in passing
        }
        self.replace(
            self.path, lambda folder: (folder / self.settings.name).write_text(dump(values))
        )

    def replace(self, folder: Path, write: Callable[[Path], object]) -> None:
        """Lets `write` fill a spare folder, so that a kill leaves no file of `folder` half done."""
        self._partial.mkdir(parents=True, exist_ok=True)
        for leftover in self._partial.iterdir():
            leftover.unlink()
        write(self._partial)
        folder.mkdir(exist_ok=True)
        for file in self._partial.iterdir():
            file.replace(folder / file.name)
        self._partial.rmdir()
