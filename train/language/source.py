"""The settings of a language model's data, and the files that they name."""

import dataclasses
import itertools
import mimetypes
import re
import sysconfig
from pathlib import Path

import numpy as np

from configs.command import note, some
from infer.chat.template import parsed_flag
from infer.data import tables
from infer.data.pictures import seems_to_have_pictures
from infer.data.reader import looks_like_chats
from train.download import dataset_copy, temporary_copy
from train.trainer.run_folder import RunFolder
from train.trainer.settings import check_choice, check_range

CHARACTERS = "char"
# The names of splits that are never trained on. The first that a folder has is for validation.
_HELD_OUT = "val", "valid", "validation", "dev", "eval", "test"
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?|dataset_dict)\b", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Data:
    """The text or the chats.

    Args:
      path: A UTF-8 text file, a folder of them, or a folder with nanoGPT's train.bin and val.bin.
        Or chats as JSONL, JSON, CSV or Parquet, or a folder of those.
      url: Downloaded if there is no path. With neither, the text is Python's standard library.
      pattern: Which files of a folder and its subfolders to read. Hidden ones never are.
      tokenizer: char, or a Hugging Face hub id or folder. By default it is the pretrained model's,
        or else char for text and gpt2 for train.bin.
      validation: The share that is held out: of a text, from its end; or of the conversations.
        A folder's files that are named for validation or testing take its place.
      validation_path: A file or a folder of validation data, in place of either.
      dataset: A data set of the Hugging Face hub, in place of a path. The pattern picks its splits.
      subset: Which of the data set's configurations to read.
      bits: Of each id in train.bin and val.bin: 16, 32 or 64. By default 16.
      format: text or chats. By default chats if the files at the path look like them.
      template_arguments: For the chat template, such as {"enable_thinking": false}.
      pictures: With false, a column of pictures is not read, and a picture in a message is refused.
    """

    path: str = ""
    url: str = ""
    pattern: str = "*"
    tokenizer: str = ""
    validation: float = 0.1
    bits: int | None = None
    format: str = ""
    template_arguments: str = ""
    validation_path: str = ""
    dataset: str = ""
    subset: str = ""
    pictures: bool = True

    @property
    def is_given(self) -> bool:
        return bool(self.path or self.url)

    @property
    def names_a_tokenizer(self) -> bool:
        """Whether it names a real tokenizer. Chats need one, since characters have no template."""
        return self.tokenizer.lower() not in ("", CHARACTERS)

    def located(self) -> "Data":
        """Returns the settings with any data set as a folder of its splits."""
        if not self.dataset:
            return self
        return dataclasses.replace(self, path=str(dataset_copy(self.dataset, self.subset)))

    def check(self) -> None:
        if self.dataset and self.is_given:
            raise ValueError("data.dataset takes the place of data.path and data.url: give one")
        if self.subset and not self.dataset:
            raise ValueError("data.subset needs data.dataset")
        check_range(self, "data.", 0, 1, "validation")
        check_choice("data.bits", str(self.bits or 16), ("16", "32", "64"))
        check_choice("data.format", self.format or "text", ("text", "chats"))
        parsed_flag("data.template_arguments", self.template_arguments)
        if self.url and not self.url.lower().startswith(("http://", "https://")):
            raise ValueError(f"data.url must start with http:// or https://, not {self.url!r}")


@dataclasses.dataclass(frozen=True)
class Splits:
    """The data's files, by their use."""

    training: list[Path]
    validation: list[Path] = dataclasses.field(default_factory=list)
    skipped: list[Path] = dataclasses.field(default_factory=list)

    def report(self, data: Data) -> None:
        def names(paths: list[Path]) -> str:
            return some([path.relative_to(Path(data.path).expanduser()) for path in paths])

        if self.validation and not data.validation_path:
            note(f"Held out for validation, in place of data.validation: {names(self.validation)}")
        if self.skipped:
            note(f"Not read: {names(self.skipped)}")


def format_of(data: Data, folder: RunFolder) -> str:
    """Returns "text" or "chats", from `data.format` or else from the files."""
    path = Path(data.path).expanduser()
    if data.format or not data.is_given or (data.path and token_folder(path)):
        return data.format.lower() or "text"
    found = [each for each in files(data, folder) if not _is_a_picture(each)]
    chats = list(filter(looks_like_chats, found))
    texts = [each for each in {*found} - {*chats} if not _is_about_the_data(each)]
    if chats and texts:
        raise ValueError(
            f"{chats[0]} looks like chats, and {min(texts)} like text: say which to read with "
            "--data.format chats or text"
        )
    return "chats" if chats else "text"


def shows_pictures(data: Data, folder: RunFolder, most_rows: int | None) -> bool:
    """Returns whether the first rows of the chats seem to have pictures. A pipe is not read."""
    parts = splits(data, folder, are_chats=True)
    found = filter(Path.is_file, parts.training + parts.validation)
    rows = itertools.islice(itertools.chain.from_iterable(map(tables.read, found)), most_rows)
    return any(seems_to_have_pictures(row.value) for row in rows)


def token_folder(path: Path) -> Path | None:
    """Returns the folder with nanoGPT's train.bin, if the path names one."""
    if path.name == "train.bin":
        return path.parent
    return path if (path / "train.bin").exists() else None


def files(data: Data, folder: RunFolder) -> list[Path]:
    """Returns the files that the settings name, but for hidden ones and those of the run."""
    path = Path(data.path).expanduser()
    if not data.path and data.url:
        return [temporary_copy(data.url)]
    if not data.path:
        return sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    if not path.exists():
        raise ValueError(f"data.path {path} does not exist")
    if not path.is_dir():
        return [path]

    def wanted(file: Path) -> bool:
        hidden = any(part.startswith(".") for part in file.relative_to(path).parts)
        return (
            file.is_file()
            and file.match(data.pattern, case_sensitive=False)
            and not (hidden or folder.holds(file))
        )

    if not (found := sorted(filter(wanted, path.rglob("*")))):
        raise ValueError(f"{path} holds no file that matches {data.pattern}")
    return found


def held_out(count: int, share: float) -> np.ndarray:
    """Returns whether each of so many examples is for validation. At least one is not."""
    held = min(max(round(count * share), share > 0), count - 1)
    if not held:
        note("Nothing is held out, so validation reads the data of training")
    return np.random.default_rng(0).permutation(count) < held


def splits(data: Data, folder: RunFolder, are_chats: bool) -> Splits:
    """Returns the files for training and for validation. None is for both."""
    named = _splits_by_name(data, folder, are_chats)
    if not data.validation_path:
        return named
    if not Path(data.validation_path).expanduser().exists():
        raise ValueError(f"data.validation_path {data.validation_path} does not exist")
    found = files(dataclasses.replace(data, path=data.validation_path), folder)
    validation = list(filter(_holds_chats, found)) if are_chats and found[1:] else found
    given = {file.resolve() for file in validation}
    training, skipped = (
        [file for file in part if file.resolve() not in given]
        for part in (named.training, named.validation + named.skipped)
    )
    if not training or not validation:
        raise ValueError("data.path and data.validation_path must each have files of their own")
    return Splits(training, validation, skipped)


def _splits_by_name(data: Data, folder: RunFolder, are_chats: bool) -> Splits:
    """Sorts a folder's files by their names, so that none named for testing is trained on.

    Among texts, a name such as `test_parser.py` counts only if every file is named for a split.
    """
    found = files(data, folder)
    path = Path(data.path).expanduser()
    if not (data.path and path.is_dir()):
        return Splits(found)
    skipped = sorted(path.glob(".*"))
    if are_chats and data.pattern == "*":
        skipped += [file for file in found if not (_holds_chats(file) or _is_a_picture(file))]
        found = list(filter(_holds_chats, found))
    names = {file: _split_named(str(file.relative_to(path))) for file in found}
    if not (are_chats or all(name or _is_about_the_data(file) for file, name in names.items())):
        names = {file: file.stem.lower() if file.parent == path else "" for file in found}
    if not (training := [file for file in found if names[file] not in _HELD_OUT]):
        return Splits(found, [], skipped)
    chosen = next((name for name in _HELD_OUT if name in names.values()), None)
    others = [file for file in found if names[file] in _HELD_OUT and names[file] != chosen]
    return Splits(training, [file for file in found if names[file] == chosen], skipped + others)


def _split_named(name: str) -> str:
    words = re.findall("[a-z]+", name.lower())
    return next((word for word in reversed(words) if word in ("train", *_HELD_OUT)), "")


def _is_about_the_data(file: Path) -> bool:
    return bool(_ABOUT_THE_DATA.match(file.name))


def _is_a_picture(file: Path) -> bool:
    return (mimetypes.guess_type(file.name)[0] or "").startswith("image/")


def _holds_chats(file: Path) -> bool:
    return tables.suffix(file) in tables.SUFFIXES and not _is_about_the_data(file)
