"""The command `python -m train.nanogpt`."""

import dataclasses
import functools
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

if __name__ == "__main__":
    from pallas_kernels.shadowing import exit_if_hidden

    exit_if_hidden()

from configs.command import note
from infer.chat.encoder import ChatEncoder
from infer.chat.formats.base import Expected
from infer.chat.prompt import ChatPrompt
from infer.engine.api import Engine
from train.command import start
from train.language.chats.dataset import Chats
from train.language.command import Command
from train.language.corpus import Corpus
from train.trainer import devices
from train.trainer.loop import train
from train.trainer.run_folder import RunFolder

_PROMPT_TOKENS = 16


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    start(Command, "nanogpt", arguments, functools.partial(_run, arguments))


def _run(arguments: Sequence[str], command: Command, folder: RunFolder) -> None:
    command.check_reward_files(arguments)
    model = command.model
    needed = [model.pretrained, model.base] if command.lora.rank or command.kind == "dpo" else []
    for source in filter(None, [*needed, command.dpo.reference]):
        if folder.holds(Path(source).expanduser()):
            raise ValueError(
                f"the run would replace its base, {os.fspath(source)}: choose another --out_dir"
            )
    data = dataclasses.replace(command.data, format=command.format(folder))
    command = dataclasses.replace(command, data=data)
    corpus = command.open_data(folder)
    task = command.task(corpus)
    if devices.is_first_host():
        source = data.dataset or data.path or data.url or "Python's standard library"
        note(f"{corpus.describe()}, from {source}")
        if isinstance(corpus, Chats):
            note(f"An example, with its trained part in ⟦ ⟧:\n{corpus.example()}")
    train(command, task, folder)
    if command.sample_tokens and devices.is_first_host():
        if isinstance(corpus, Chats):
            print(_answer(command, corpus, folder))
        elif isinstance(corpus, Corpus):
            print(_sample(command, corpus, folder))


def _answer(command: Command, chats: Chats, folder: RunFolder) -> str:
    """Answers the first prompt of the validation data with the exported model."""
    ids, trained = chats.sequence(chats.validation[0])
    prompt = ids[: trained.argmax()].tolist()
    views = tuple(x for x in chats.views.get(chats.validation[0], ()) if x.start < len(prompt))
    engine = Engine.load(folder.model, command.dtype, pictures=bool(views))
    asked: Any = prompt
    if views:
        form = ChatEncoder(engine.tokenizer).format
        asked = ChatPrompt(prompt, Expected(), form, engine.tokenizer, views)
    [result] = engine.generate([asked], max_new_tokens=command.sample_tokens)
    return chats.tokenizer.decode(prompt) + result.text


def _sample(command: Command, corpus: Corpus, folder: RunFolder) -> str:
    """Continues the start of the validation data with the exported model, as a user would."""
    engine = Engine.load(folder.model, command.dtype, pictures=False)
    tokenizer = corpus.tokenizer
    recalled = command.model.context // 2
    ids = corpus.validation[: min(_PROMPT_TOKENS, recalled)].tolist()
    end = len(ids) + command.sample_tokens
    while len(ids) < end:  # Each time that the context is full, it goes on from the last half.
        prompt = tokenizer.decode(ids[-recalled:])
        count = end - len(ids)
        [result] = engine.generate(prompt, max_new_tokens=count, temperature=0.8, seed=len(ids))
        ids += result.token_ids
        if result.finish_reason != "context":
            break
    return tokenizer.decode(ids)


if __name__ == "__main__":
    main()
