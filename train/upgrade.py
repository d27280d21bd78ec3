"""Brings the folder of a run that an earlier release stored to the present format.

This is the only code that knows format 1. Such a run may differ from a new one in these ways:

- Its checkpoint lacks a checksum, and does not say which step the exported model is from.
- Its settings lack `data.format`, which then is text.
- It trained a stored copy of a tied head apart from the embedding.
- It took its vocabulary and its BOS and EOS ids from fewer of the tokenizer's files.
- It knows its data by another reading: with no BOS and by tokenizer.json alone, with test files
  among the training data, with rows that are now left out, or with less of a chat in its prompts.
"""

import dataclasses
import itertools
import json
import math
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import yaml

from configs.command import note, some
from infer.chat.encoder import ChatEncoder
from infer.chat.template import render
from infer.data import records, tables
from infer.data.render import PLAIN_TEMPLATE
from infer.text.files import pieces
from infer.text.tokenizer import Tokenizer
from models.files import hub
from models.files.json_config import Settings
from train.language import source, tokenize
from train.language.chats.dataset import Chats
from train.language.corpus import Corpus
from train.language.source import Data
from train.trainer import checkpoints, devices
from train.trainer.run_folder import RunFolder


def upgrade(command: Any, folder: RunFolder) -> bool:
    """Upgrades the run that `command` resumes, says what changed, and returns whether it did.

    If the data is not the run's own, it raises a ValueError and changes nothing.
    """
    steps = [int(each.name) for each in folder.checkpoints.glob("*") if each.name.isdecimal()]
    if not steps:
        return False
    checkpoint = folder.checkpoints / str(max(steps))
    facts_file = checkpoint / "progress" / "metadata"
    facts = Settings.read(facts_file)
    if facts.get("version", int) != 1:
        return False
    settings = yaml.safe_load(folder.settings.read_bytes())
    values = {**facts.values, "version": checkpoints.FORMAT_VERSION}
    values |= _exported(folder, max(steps), settings["keep"])
    if "checksum" not in values:
        with checkpoints.one_error(f"the checkpoint {checkpoint} is damaged"):
            values["checksum"] = _checksum(checkpoint / "state")
    changes: list[str] = []
    if isinstance(command.data, Data):
        has_head = "weights:lm_head.weight" in (checkpoint / "state" / "_METADATA").read_text()
        settings["model"]["tied"] = not has_head
        changes = _upgrade_data(command, settings["data"], values["identity"], folder)
    if changes and settings["keep"].lower() == "best":  # The losses before are of other tokens.
        values["best_loss"] = math.inf
        changes.append("the next validation replaces the model, and later ones compare with it")
    devices.wait_for_hosts()
    if devices.is_first_host():  # The version goes last, so a kill only repeats the upgrade.
        text = yaml.safe_dump(settings, sort_keys=False)
        folder.replace(folder.path, lambda spare: (spare / folder.settings.name).write_text(text))
        text = json.dumps(values)
        folder.replace(facts_file.parent, lambda spare: (spare / facts_file.name).write_text(text))
        note(f"Upgraded {folder.path} from format 1 to {checkpoints.FORMAT_VERSION}")
        for change in changes or ["it goes on as it was"]:
            note(f"From step {max(steps)}, {change}")
    devices.wait_for_hosts()
    return True


def _upgrade_data(
    command: Any, settings: dict[str, Any], identity: dict[str, Any], folder: RunFolder
) -> list[str]:
    """Checks the data by the old readings, and gives the settings and the identity the present one.

    Returns how that reading differs.
    """
    settings["format"] = settings.get("format") or "text"
    settings["pictures"] = False  # A column of pictures was not read.
    are_chats = settings["format"].lower() == "chats"
    tokenizer = command.data.tokenizer or command.model.pretrained
    data = dataclasses.replace(command.data, tokenizer=tokenizer)
    context = command.model.context
    now = Chats.open(data, folder, context) if are_chats else Corpus.open(data, folder)
    changes: list[str] | None = []
    if now.fingerprint() != (stored := identity["data"]):
        splits = source.splits(data, folder, are_chats)
        readings = _old_chats(data, folder, splits) if are_chats else _old_texts(data, folder, now)
        changes = next((each for known, each in readings if known == stored), None)
        if changes is not None and splits.validation:
            changes.append(f"these files are no longer trained on: {some(splits.validation)}")
    if changes is None:
        raise ValueError(
            f"cannot resume: the run's data was {stored!r}, and is now {now.fingerprint()!r}"
        )
    if not command.model.pretrained:
        if identity["vocab_size"] < now.tokenizer.size and now.tokenizer.files:
            settings["tokenizer"] = _keep_vocabulary(now.tokenizer, folder)
            now = Corpus.open(dataclasses.replace(data, tokenizer=settings["tokenizer"]), folder)
            changes.append(f"its tokenizer is {settings['tokenizer']}, which has no further tokens")
        for key, value in now.tokenizer.special_ids.items():
            if identity.get(key, value) != value:
                changes.append(f"{key} is {value}, where it was {identity[key]}")
                identity[key] = value
    identity["data"] = now.fingerprint()
    return changes


def _keep_vocabulary(tokenizer: Tokenizer, folder: RunFolder) -> str:
    """Stores the tokenizer without the tokens that the run has no embeddings for."""
    assert tokenizer.files
    backend = tokenizer.files.stored()
    known = backend.get_vocab()
    names = {key: text for key, text in tokenizer.template_tokens.items() if text in known}
    eos_ids = tokenizer.eos_ids.intersection(known.values())
    own = dataclasses.replace(tokenizer, backend=backend, template_tokens=names, eos_ids=eos_ids)
    if devices.is_first_host():
        folder.replace(folder.path / "tokenizer", own.write)
    devices.wait_for_hosts()
    return str((folder.path / "tokenizer").absolute())


def _old_texts(data: Data, folder: RunFolder, now: Any) -> Iterator[tuple[str, list[str]]]:
    """Yields the fingerprint of each old reading of a text, and how the present one differs."""
    if data.path and source.token_folder(Path(data.path).expanduser()):
        return
    files = source.files(data, folder)
    corrected = "the text has the tokens that inference gives it, with any BOS and added tokens"
    for documents, changes in (tokenize.documents, []), (_first_documents, [corrected]):
        ids = tokenize.stored(documents(files, now.tokenizer), now.tokenizer.size, folder.path)
        end = int(len(ids) * (1 - data.validation))
        yield Corpus(ids[:end], ids[end:], now.tokenizer).fingerprint(), changes


def _first_documents(files: Any, tokenizer: Tokenizer) -> Iterator[list[int]]:
    """Yields ids by tokenizer.json alone, piece by piece, and with no BOS."""
    backend = tokenizer.files.stored() if tokenizer.files else tokenizer.backend
    backend.encode_special_tokens = True
    known = set(backend.get_vocab().values())
    for file in files:
        yield from (backend.encode(piece, add_special_tokens=False).ids for piece in pieces(file))
        yield sorted(tokenizer.eos_ids & known)[:1]


def _old_chats(
    data: Data, folder: RunFolder, splits: source.Splits
) -> Iterator[tuple[str, list[str]]]:
    """Yields the old fingerprint of conversations, and how the present reading differs."""
    files = source.files(data, folder)
    if data.path and Path(data.path).expanduser().is_dir() and data.pattern == "*":
        files = [file for file in files if file.suffix.lower() in (".json", ".jsonl", ".ndjson")]
    tokenizer = Tokenizer.read(hub.folder(data.tokenizer, weights=False))
    template = tokenizer.template
    checksum = 0
    changed = 0
    repaired = 0
    chats = ChatEncoder(tokenizer)
    for row in itertools.chain.from_iterable(map(tables.read, files)):
        checksum = zlib.crc32(json.dumps(row.value, ensure_ascii=False).encode(), checksum)
        old = records.parse(_as_once_read(row.value), tokenizer.template is not None)
        new = records.parse(row.value, tokenizer.template is not None)
        changed += _meaning(old) != _meaning(new)
        if tokenizer.template and isinstance(new, records.Chat):
            repaired += _is_rendered_otherwise(new, row.value, chats)
        template = template or (PLAIN_TEMPLATE if isinstance(old, records.Chat) else None)
    changes = [f"{changed:,} rows follow keys that were ignored, such as label"] * bool(changed)
    if repaired:
        changes.append(f"{repaired:,} conversations are shown whole, and as the server shows them")
    if added := [file for file in splits.training if file not in files]:
        changes.append(f"these files are trained too: {some(added)}")
    facts = template, tokenizer.size, data.validation, data.template_arguments
    checksum = zlib.crc32(ascii(facts).encode(), checksum)
    yield f"conversations of checksum {checksum:08x}", changes


def _is_rendered_otherwise(chat: records.Chat, row: Any, chats: ChatEncoder) -> bool:
    """Returns whether a chat's text differs from what its template alone would give."""
    own = chats.tokenizer
    turns = [x for each in row.values() if isinstance(each, list) for x in each]
    contents = (turn.get("content") for turn in turns if isinstance(turn, dict))
    if any(isinstance(content, list) and len(content) > 1 for content in contents):
        return True  # Its parts were joined with nothing between them.
    variables = {**own.template_tokens, "messages": chat.messages, "tools": chat.tools}
    try:
        before = render((chat.tools and own.tools_template) or own.template or "", variables)
        return before != own.unescaped(chats.render(chat.messages, chat.tools))
    except ValueError:
        return True


def _as_once_read(row: dict[str, Any]) -> dict[str, Any]:
    """Returns a row without the keys that format 1 ignored."""
    row = {key.lower(): value for key, value in row.items() if value is not None}
    kept = {"messages", "conversations", "prompt", "completion", "text"}
    kept |= {"system"} if row.keys() & {"messages", "conversations"} else set()
    return {key: _without_marks(value) for key, value in row.items() if key in kept}


def _without_marks(turns: Any) -> Any:
    if not isinstance(turns, list):
        return turns
    ignored = records.MARKS.keys() - {"weight"}
    return [{key: x for key, x in turn.items() if key.lower() not in ignored} for turn in turns]


def _meaning(record: records.Chat | records.Plain | None) -> object:
    return record.trained if isinstance(record, records.Chat) else type(record)


def _exported(folder: RunFolder, step: int, keep: str) -> dict[str, Any]:
    """Returns the step and the validation loss of the exported model."""
    lines = folder.metrics.read_bytes().splitlines() if folder.metrics.exists() else []
    rows = map(json.loads, lines[:step])
    losses = {row["step"]: row["validation_loss"] for row in rows if "validation_loss" in row}
    if keep.lower() == "best" and losses:
        step = min(losses, key=losses.__getitem__)
    return {"model_step": step, "model_loss": losses.get(step)}


def _checksum(state: Path) -> int:
    reader = ocp.PyTreeCheckpointer()
    names = reader.metadata(state.resolve()).item_metadata.tree
    as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), names)
    return int(checkpoints.checksum(reader.restore(state.resolve(), restore_args=as_numpy)))
