"""The command `python -m train.cnn`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

if __name__ == "__main__":
    from pallas_kernels.shadowing import exit_if_hidden

    exit_if_hidden()

from configs.command import note
from train.command import start
from train.trainer import devices
from train.trainer.loop import train
from train.trainer.run_folder import RunFolder
from train.trainer.settings import Run, changed
from train.vision.augment import Augment
from train.vision.dataset import Data, ImageSet
from train.vision.task import Model, classification_task


@dataclasses.dataclass(frozen=True)
class Command(Run):
    """Trains an MLP, AlexNet or ResNet to classify images, or fine-tunes a pretrained ResNet.

    Args:
      batch_size: Images in each update, over all devices and slices.
      validation_batches: The most batches in a validation, which else takes every held-out image.
      model: The model.
      data: The images.
      augment: Random changes to the training images.
    """

    batch_size: int = 128
    validation_batches: int = 1000
    model: Model = Model()
    data: Data = Data()
    augment: Augment = Augment()

    def fitting_defaults(self) -> dict[str, Any]:
        optimizer = {"learning_rate": 1e-3, "warmup_steps": 20, "weight_decay": 0.05}
        return {"optimizer": optimizer} if self.model.pretrained else {}

    def unused(self) -> list[str]:
        names = super().unused()
        if self.model.pretrained:
            names += changed(self.model, "model.", "family")
        if self.model.pretrained or self.model.family.lower().startswith("resnet"):
            names += changed(self.model, "model.", "layers", "width")
        return names

    def check(self) -> None:
        super().check()
        if self.remat:
            raise ValueError("remat is for language models; use accumulation to save memory")
        self.model.check()
        self.data.check()
        self.augment.check()


def main(arguments: Sequence[str] | None = None) -> None:
    start(Command, "cnn", arguments, _run)


def _run(command: Command, folder: RunFolder) -> None:
    prescribed = None
    if command.model.pretrained:
        prescribed = command.model.open().preprocessing().at_size(command.data.size)
    images = ImageSet.open(command.data, folder.path, prescribed)
    task = classification_task(command, command.model, images, command.augment)
    if devices.is_first_host():
        note(f"{images.describe()}, from {command.data.path or command.data.download}")
    saved = train(command, task, folder)
    if saved and devices.is_first_host():
        print(f"Validation accuracy {saved['validation_accuracy']:.2%} at step {saved['step']}")


if __name__ == "__main__":
    main()
