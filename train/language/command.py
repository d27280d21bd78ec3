"""The settings of a language model's training, and the data and the task that they make."""

import dataclasses
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from configs.command import note
from configs.parse import several
from models.towers.design import Design
from train.language.chats.dataset import Chats
from train.language.corpus import Corpus
from train.language.dpo.task import dpo_task
from train.language.grpo.prompts import Prompts
from train.language.grpo.rewards import Rewards, names_a_file
from train.language.grpo.task import grpo_task
from train.language.lora import Lora
from train.language.method import METHODS, Dpo, Grpo
from train.language.model import Model
from train.language.source import Data, format_of, shows_pictures, token_folder
from train.language.task import next_token_task
from train.trainer.run_folder import RunFolder
from train.trainer.settings import Run, changed, check_choice, check_range
from train.trainer.task import Task

# The peak learning rates of fine-tuning, for all weights and for an adapter.
_RATES = {"sft": (5e-5, 5e-4), "dpo": (5e-6, 5e-5), "grpo": (5e-6, 5e-5)}
_MOST_VALIDATED = 2**24  # Sequences.


@dataclasses.dataclass(frozen=True)
class Command(Run):
    """Trains a GPT-2 or Llama language model, or fine-tunes one, by DPO and GRPO too.

    Args:
      model: The model.
      data: The text, the chats, the pairs or the prompts.
      lora: The adapter.
      sample_tokens: How long a sample to print at the end; 0 for none.
      method: sft learns the data's tokens, dpo its preferences, and grpo what a reward scores.
      reward: For grpo: exact, number, pattern:REGEX or FILE.py:FUNCTION. Repeat it to add several.
      dpo: For the method dpo.
      grpo: For the method grpo.
    """

    model: Model = Model()
    data: Data = Data()
    sample_tokens: int = 500
    lora: Lora = Lora()
    method: str = "sft"
    reward: str | tuple[str, ...] = ()
    dpo: Dpo = Dpo()
    grpo: Grpo = Grpo()

    @property
    def kind(self) -> str:
        """The method, in lower case."""
        return self.method.lower()

    def fitting_defaults(self) -> dict[str, Any]:
        """Returns the defaults for fine-tuning, which follow the presets for it."""
        if not self.model.pretrained:
            return {}
        self.model.check()
        self.data.check()
        check_choice("method", self.method, METHODS)
        adapter = self.model.adapter
        rate = _RATES[self.kind][bool(self.lora.rank or adapter)]
        values: dict[str, Any] = {"steps": 200, "validate_every": 20, "keep": "best", "model": {}}
        values["optimizer"] = {"learning_rate": rate, "warmup_steps": 10, "weight_decay": 0}
        if adapter:
            values["lora"] = {"rank": adapter.rank, "alpha": Lora.of(adapter).alpha}
            values["model"]["quantize"] = self.model.with_its_adapters_scheme().quantize
        if self.format(RunFolder(self.out_dir)) == "text":
            return values
        if has_pictures := self.has_pictures():  # Its rows are twice as long.
            values["remat"] = True
        values["model"]["context"] = self.model.usual_chat_context(has_pictures)
        if self.kind == "grpo":
            return values | {"batch_size": 64, "validation_batches": 4, "save_every": 20}
        return values | {"epochs": 3 if self.kind == "sft" else 1, "batch_size": 4}

    def has_pictures(self, most_rows: int | None = 100) -> bool:
        """Returns whether the model reads pictures, and the first chats seem to have some."""
        data = self.data.located()
        reads_them = data.is_given and isinstance(self._design(), Design)
        return reads_them and shows_pictures(data, RunFolder(self.out_dir), most_rows)

    def unused(self) -> list[str]:
        names = super().unused()
        if self.model.pretrained:
            sizes = "layers", "heads", "kv_heads", "width", "mlp_width", "experts"
            names += changed(self.model, "model.", "family", *sizes)
        if self.model.pretrained or not self.model.experts:
            names += changed(self.model, "model.", "experts_per_token")
        if self.lora.rank:
            names += changed(self.model, "model.", "tied")
        if self.model.adapter:
            names += changed(self.lora, "lora.", "targets")
        if self.kind != "sft":
            terms = "dropout", "z_loss", "label_smoothing", "fp8", "balancing"
            names += changed(self.model, "model.", *terms) + changed(self.lora, "lora.", "dropout")
        for method, own in ("dpo", self.dpo), ("grpo", self.grpo):
            names += changed(own, f"{method}.", *vars(own)) if method != self.kind else []
        path = Path(self.data.path).expanduser()
        if self.data.path and token_folder(path):
            return names + changed(self.data, "data.", "validation", "pattern")
        is_folder = self.data.dataset or (self.data.path and path.is_dir())
        return names + changed(self.data, "data.", "bits", *[] if is_folder else ["pattern"])

    def check(self) -> None:
        super().check()
        check_range(self, "", 0, 2**31, "sample_tokens")
        if self.validation_batches * self.batch_size > _MOST_VALIDATED:
            raise ValueError(
                f"validation_batches times batch_size must be at most {_MOST_VALIDATED:,}"
            )
        self.model.check()
        self.data.check()
        self.lora.check()
        if self.lora.rank and not self.model.pretrained:
            raise ValueError("lora.rank needs model.pretrained")
        if self.model.scheme and not self.lora.rank:
            raise ValueError("model.quantize needs lora.rank: quantized weights cannot be trained")
        if self.model.tune_tower and self.lora.rank:
            raise ValueError("model.tune_tower needs tuning in full: an adapter holds no tower")
        self._check_method()
        if adapter := self.model.adapter:
            own = Lora.of(adapter)
            if self.lora.rank != own.rank or not math.isclose(
                self.lora.settled_alpha, own.settled_alpha
            ):
                raise ValueError(
                    f"{self.model.pretrained} has lora.rank {own.rank} and lora.alpha "
                    f"{own.alpha:g}. To train it otherwise, merge it first with infer.merge"
                )

    def check_reward_files(self, arguments: Sequence[str]) -> None:
        """Refuses a reward's file unless a flag names it, so no config or stored run runs code."""
        is_a_flag = any(each.partition("=")[0] == "--reward" for each in arguments)
        if not is_a_flag and (file := next(filter(names_a_file, several(self.reward)), None)):
            raise ValueError(
                f"the reward {file} runs code, so only the command line can name it: give every "
                "reward with --reward"
            )

    def open_data(self, folder: RunFolder) -> Corpus | Chats | Prompts:
        data = self.data.located()
        data = dataclasses.replace(data, tokenizer=data.tokenizer or self._tokenizer())
        if self.kind != "sft" and self.has_pictures(most_rows=None):
            raise ValueError(
                f"the data has pictures, but {self.kind} reads only text. To leave a column of "
                "them unread, give --data.pictures false"
            )
        if self.kind == "grpo":
            return Prompts.open(data, folder, self.model.context - self.grpo.max_new_tokens)
        if self.kind == "dpo":
            return Chats.open(data, folder, self.model.context, are_pairs=True)
        if self.format(folder) == "chats":
            return Chats.open(data, folder, self.model.context, design=self._design())
        if data.template_arguments:
            note("data.template_arguments has no effect on text")
        return Corpus.open(data, folder)

    def task(self, data: Corpus | Chats | Prompts) -> Task:
        if isinstance(data, Prompts):
            rewards = Rewards.open(several(self.reward), data.training + data.validation)
            return grpo_task(self, self.model, data, self.lora, self.grpo, rewards)
        if isinstance(data, Chats) and self.kind == "dpo":
            return dpo_task(self, self.model, data, self.lora, self.dpo)
        return next_token_task(self, self.model, data, self.lora)

    def format(self, folder: RunFolder) -> str:
        return format_of(self.data.located(), folder) if self.kind == "sft" else "chats"

    def _design(self) -> Design | str:
        return self.model.design() if self.data.pictures else "data.pictures is false"

    def _tokenizer(self) -> str:
        """Returns where the pretrained model's tokenizer is. An adapter may have none."""
        adapter = self.model.adapter
        if adapter and not (adapter.folder / "tokenizer.json").exists():
            return os.fspath(self.model.base)
        return self.model.pretrained

    def _check_method(self) -> None:
        check_choice("method", self.method, METHODS)
        if self.kind != "sft" and not self.model.pretrained:
            raise ValueError(f"the method {self.kind} needs model.pretrained")
        if bool(self.reward) != (self.kind == "grpo"):
            raise ValueError("the method grpo needs a --reward, and no other method takes one")
        self.dpo.check()
        if self.kind == "grpo":
            self.grpo.check(self.batch_size, self.model.context)
