"""Finds a checkpoint's files, in a folder or on the Hugging Face hub."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.utils import tqdm

from models.files.json_config import Settings

type Source = str | os.PathLike[str]

_WEIGHTS = ["model.safetensors*", "model-*.safetensors"]
ADAPTER = "adapter_config.json", "adapter_model.safetensors"
PREPROCESSOR = "preprocessor_config.json"
PROCESSOR = "processor_config.json"
PROCESSOR_FILES = [PROCESSOR, "video_preprocessor_config.json", "chat_template.json"]
TOOLS_TEMPLATE = "additional_chat_templates/tool_use.jinja"
TOKENIZER = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    TOOLS_TEMPLATE,
]
GENERATION = "generation_config.json"
MODULES = "modules.json"  # It lists the stages of a sentence-transformers model.


class _LateBar(tqdm):
    """A bar that appears after a second, so a model that is already downloaded shows none."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"delay": 1})


@dataclasses.dataclass(frozen=True)
class Revision(os.PathLike[str]):
    """A hub id at a branch, tag or commit. A folder has no revisions."""

    source: str
    name: str | None

    def __fspath__(self) -> str:
        return self.source


def config_file(source: Source, name: str = "config.json") -> Path:
    """Fetches this file alone, so that an unusable model costs no long download."""
    return _find(source, name, functools.partial(huggingface_hub.hf_hub_download, filename=name))


def folder(source: Source, weights: bool = True, processor: bool = False) -> Path:
    files = ["config.json", PREPROCESSOR, GENERATION, *TOKENIZER, *PROCESSOR_FILES * processor]
    return _snapshot(source, files + _WEIGHTS if weights else files)


def pipeline_folder(source: Source) -> Path:
    """Fetches a folder in diffusers' layout, without any second copy of the weights in one file."""
    weights = [f"*/{prefix}{name}" for prefix in ("", "diffusion_pytorch_") for name in _WEIGHTS]
    return _snapshot(source, ["*.json", *(f"tokenizer/{name}" for name in TOKENIZER), *weights])


def encoder_folder(source: Source, weights: bool = True) -> Path:
    """Fetches a folder in sentence-transformers' layout, whose stages have numbered folders."""
    files = [MODULES, "config.json", "config_sentence_transformers.json", "sentence_*_config.json"]
    files += [*TOKENIZER, *_WEIGHTS] if weights else []
    return _snapshot(source, [*files, *(f"[0-9]*_*/{name}" for name in files)])


def adapter_folder(source: Source) -> Path:
    return _snapshot(source, [*ADAPTER, GENERATION, *TOKENIZER])


def generation_config(folders: Sequence[Path]) -> Settings:
    """Joins the folders' generation_config.json. An adapter's comes first, and its keys win."""
    files = [Settings.read(each / GENERATION) for each in folders if (each / GENERATION).exists()]
    values = {k: v for file in reversed(files) for k, v in file.values.items() if v is not None}
    return Settings(values, files[0].source if files else GENERATION)


def _snapshot(source: Source, files: list[str]) -> Path:
    options: Any = {"allow_patterns": files, "tqdm_class": _LateBar}
    return _find(source, "", functools.partial(huggingface_hub.snapshot_download, **options))


def _find(source: Source, name: str, download: Callable[..., Any]) -> Path:
    revision = source.name if isinstance(source, Revision) else None
    source = os.fspath(source)
    path = Path(source).expanduser()
    if source and path.is_dir():
        return path / name
    try:
        return Path(download(source, revision=revision))
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        what = "it" if name in ("", "config.json") else f"a {name} for it"
        raise OSError(
            f"{source!r} is not a folder, and the Hugging Face hub did not serve {what} "
            f"(a gated model needs `hf auth login`): {cause}"
        ) from error
