"""The settings of a language model's data, and the files that they name."""

import dataclasses
import re
import sysconfig
from pathlib import Path

from infer.text.chat_template import parsed_flag
from train.download import download
from train.trainer.run_folder import RunFolder
from train.trainer.settings import check_choice, check_range

CHARACTERS = "char"
_CHAT = re.compile(
    rb'(\xef\xbb\xbf)?\s*\[?\s*\{.*"(messages|conversations|prompt|completion|text)"\s*:',
    re.DOTALL | re.IGNORECASE,
)


@dataclasses.dataclass(frozen=True)
class Data:
    """The text or the chats.

    Args:
      path: A UTF-8 text file, a folder of them, or a folder with nanoGPT's train.bin and val.bin.
        Or a JSONL file of chats, or a folder of those.
      url: Downloaded if there is no path. With neither, the text is Python's standard library.
      pattern: Which files of a folder and its subfolders to read. Hidden ones never are.
      tokenizer: char, or a Hugging Face hub id or folder. By default it is the pretrained model's,
        or else char for text and gpt2 for train.bin.
      validation: The share that is held out: of a text, from its end; or of the conversations.
      bits: Of each id in train.bin and val.bin: 16, 32 or 64. By default 16.
      format: text or chats. By default chats if the files at the path look like them.
      template_arguments: For the chat template, such as {"enable_thinking": false}.
    """

    path: str = ""
    url: str = ""
    pattern: str = "*"
    tokenizer: str = ""
    validation: float = 0.1
    bits: int | None = None
    format: str = ""
    template_arguments: str = ""

    @property
    def names_a_tokenizer(self) -> bool:
        """Whether it names a real tokenizer. Chats need one, since characters have no template."""
        return self.tokenizer.lower() not in ("", CHARACTERS)

    def check(self) -> None:
        check_range(self, "data.", 0, 1, "validation")
        check_choice("data.bits", str(self.bits or 16), ("16", "32", "64"))
        check_choice("data.format", self.format or "text", ("text", "chats"))
        parsed_flag("data.template_arguments", self.template_arguments)
        if self.url and not self.url.lower().startswith(("http://", "https://")):
            raise ValueError(f"data.url must start with http:// or https://, not {self.url!r}")


def files(data: Data, folder: RunFolder) -> list[Path]:
    path = Path(data.path).expanduser()
    if not data.path and data.url:
        return [download(data.url)]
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


def looks_like_chats(file: Path) -> bool:
    with file.open("rb") as stream:
        return bool(_CHAT.match(stream.read(2**16)))
