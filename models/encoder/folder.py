"""Opens a folder as sentence-transformers does.

Its modules.json lists stages by the names of their classes, and activations are named likewise.
Those names are only looked up in the tables here, and never imported. A folder with no such list
is a plain checkpoint, which gets sentence-transformers' default stages.
"""

import dataclasses
import functools
import json
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike

from models.checkpoint.read import Checkpoint, resolve_dtype
from models.encoder import bert_checkpoint, stages
from models.encoder.bert import Bert
from models.encoder.model import EncoderModel
from models.encoder.stages import Mode, Pooling, Stage
from models.encoder.weights import filled
from models.files import hub
from models.files.json_config import Settings, one_of
from models.files.tensors import list_tensors
from models.text.base import LanguageModel
from models.text.families import MODEL_TYPES

_STAGES = "Transformer", "Pooling", "Dense", "Normalize", "LayerNorm", "Dropout"
# Before version 6 each mode had a flag, `pooling_mode_` and then this key.
_MODES: dict[str, Mode] = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_UNSUPPORTED_OPTIONS = (
    *("processing_kwargs", "query_expansion", "query_length", "document_length"),
    *("tokenizer_args", "processor_kwargs", "config_args", "config_kwargs"),
    "tokenizer_name_or_path",
)


class _Listed(NamedTuple):
    kind: str  # One of `_STAGES`.
    folder: Path

    @property
    def settings(self) -> Settings:
        return Settings.read(self.folder / "config.json", optional=self.kind == "Normalize")


@dataclasses.dataclass(frozen=True)
class EncoderFolder:
    """The settings of an encoder, whose weights `read` reads."""

    folder: Path  # The transformer's, which has the tokenizer.
    config: Settings  # Its config.json.
    options: Settings  # sentence_bert_config.json, which says how texts become tokens.
    general: Settings  # config_sentence_transformers.json, which has the prompts.
    listed: tuple[_Listed, ...] | None  # The stages after the transformer. None if it has no list.

    @classmethod
    def open(cls, source: hub.Source) -> "EncoderFolder":
        cls._parse(hub.encoder_folder(source, weights=False))  # It may refuse before the download.
        return cls._parse(hub.encoder_folder(source))

    @classmethod
    def _parse(cls, root: Path) -> "EncoderFolder":
        listed = _listed(root) if (root / hub.MODULES).exists() else None
        folder = listed[0].folder if listed else root
        config = Settings.read(folder / "config.json")
        config.choice("model_type", dict.fromkeys((*bert_checkpoint.MODEL_TYPES, *MODEL_TYPES)))
        # Early versions named this file after the model's type.
        file = min(folder.glob("sentence_*_config.json"), default=None) if listed else None
        options = Settings.read(file) if file else Settings({}, "sentence_bert_config.json")
        options.refuse(*_UNSUPPORTED_OPTIONS)
        general = Settings.read(root / "config_sentence_transformers.json", optional=True)
        return cls(folder, config, options, general, listed and listed[1:])

    @property
    def reranks(self) -> bool:
        """Whether it is a cross-encoder, which scores a pair of texts."""
        kinds = {"sentencetransformer": False, "crossencoder": True}
        return self.general.choice("model_type", kinds, "SentenceTransformer") or self._classifies

    @property
    def prompts(self) -> dict[str, str]:
        """The texts that may go before an input, by name. Every model has these two."""
        named = self.general.section("prompts")
        return {"query": "", "document": ""} | {k: named.get(k, str, "") for k in named.values}

    @property
    def default_prompt(self) -> str:
        name = self.general.get("default_prompt_name", str, "")
        if name and name not in self.prompts:
            raise self.general.error(f"default_prompt_name {name!r} is not among the prompts")
        return self.prompts.get(name, "")

    @property
    def takes_messages(self) -> bool:
        """Whether a text goes through the chat template, if there is one."""
        return self.listed is None or "message" in self.options.section("modality_config").values

    def read(self, dtype: DTypeLike) -> EncoderModel:
        dtype = resolve_dtype(dtype, self.config)
        transformer = self._transformer(dtype)
        listed = list(self.listed or ())
        after: list[Stage] = []
        if self._classifies:
            pooling = Pooling(("cls",))
            after += bert_checkpoint.read_classifier(self.folder, self.config, dtype)
        elif self.listed is None:
            pooling = Pooling(("lasttoken" if self._is_named("ForCausalLM") else "mean",))
        elif listed and listed[0].kind == "Pooling":
            pooling = _pooling(listed.pop(0).settings)
        else:
            raise ValueError(f"{self.folder}: a Pooling stage must follow the Transformer")
        model = EncoderModel(transformer, pooling, after)
        for each in listed:
            model.stages.append(_stage(each, model.width, dtype))
        if self.reranks:
            model.stages.append(stages.Activate(self._score_activation(model.width)))
        return model

    @property
    def _classifies(self) -> bool:
        """Whether the transformer has a head of its own, which gives scores."""
        if self.listed is None:
            return self._is_named("ForSequenceClassification")
        tasks = {"feature-extraction": False, "sequence-classification": True}
        return self.options.choice("transformer_task", tasks, "feature-extraction")

    def _is_named(self, ending: str) -> bool:
        return any(str(x).endswith(ending) for x in self.config.get("architectures", list, []))

    def _transformer(self, dtype: jnp.dtype) -> Bert | LanguageModel:
        if bert_checkpoint.is_bert(self.config):
            return bert_checkpoint.read_bert(self.folder, self.config, dtype)
        if self._classifies:
            kinds = one_of(bert_checkpoint.MODEL_TYPES)
            raise self.config.error(f"the model_type of a cross-encoder must be {kinds}")
        return Checkpoint.open(self.folder, dtype, with_head=False).read()

    def _score_activation(self, labels: int) -> stages.Activation:
        """Returns a reranker's activation, from the newest place that names one."""
        places = (
            (self.general, "activation_fn"),
            (self.config.section("sentence_transformers"), "activation_fn"),
            (self.config, "sbert_ce_default_activation_function"),
        )
        named = (_activation(settings, key) for settings, key in places if settings.values.get(key))
        return next(named, stages.ACTIVATIONS["sigmoid" if labels == 1 else "identity"])


def is_encoder(source: hub.Source) -> bool:
    """Returns whether a model is for embedding or reranking, and not for generating."""
    root = hub.encoder_folder(source, weights=False)
    config = Settings.read(root / "config.json", optional=True)
    return (root / hub.MODULES).exists() or bert_checkpoint.is_bert(config)


def _listed(root: Path) -> tuple[_Listed, ...]:
    path = root / hub.MODULES
    try:
        entries = [Settings(dict(each), str(path)) for each in json.loads(path.read_bytes())]
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} must hold a JSON list of objects: {error}") from None
    listed = []
    for entry in entries:
        name = entry.get("type", str)
        kind = name.rpartition(".")[2]
        if not name.startswith("sentence_transformers.") or kind not in _STAGES:
            raise entry.error(f"the stage {name} is not supported; it must be {one_of(_STAGES)}")
        if Path(inner := entry.get("path", str, "")).name != inner or inner == "..":
            raise entry.error(f"the path {inner!r} must be the name of a folder beside this file")
        if kind != "Dropout":
            listed.append(_Listed(kind, root / inner))
    if not listed or listed[0].kind != "Transformer":
        raise ValueError(f"{path}: the first stage must be a Transformer")
    return tuple(listed)


def _pooling(settings: Settings) -> Pooling:
    named = settings.values.get("pooling_mode")
    flagged = [m for key, m in _MODES.items() if settings.get(f"pooling_mode_{key}", bool, False)]
    modes = named if isinstance(named, list) else [named] if named else flagged
    known = list(_MODES.values())
    if unknown := [mode for mode in modes if mode not in known]:
        message = f"pooling_mode {unknown[0]!r} is not supported; it must be {one_of(known)}"
        raise settings.error(message)
    return Pooling(tuple(modes or ["mean"]), settings.get("include_prompt", bool, True))


def _stage(listed: _Listed, width: int, dtype: jnp.dtype) -> Stage:
    """Reads a stage whose input has this width."""
    if listed.kind in ("Transformer", "Pooling"):
        raise ValueError(f"{listed.folder}: a {listed.kind} stage cannot follow the pooling")
    settings = listed.settings
    settings.require(module_input_name="sentence_embedding", in_features=width, dimension=width)
    outputs = dict.fromkeys(("sentence_embedding", "scores"))
    settings.choice("module_output_name", outputs, "sentence_embedding")
    if listed.kind == "Normalize":
        return stages.Normalize()
    stored = {tensor.name: tensor for tensor in list_tensors(listed.folder)}
    if listed.kind == "LayerNorm":
        return filled(functools.partial(stages.Standardize, width), listed.folder, stored, dtype)
    dense = functools.partial(
        stages.Dense,
        width,
        settings.positive("out_features", int),
        _activation(settings, "activation_function"),
        bias=settings.get("bias", bool, True),
        skips=settings.get("use_residual", bool, False),
    )
    return filled(dense, listed.folder, stored, dtype)


def _activation(settings: Settings, key: str) -> stages.Activation:
    name = settings.get(key, str, "torch.nn.Tanh")
    kind = name.rpartition(".")[2].lower()
    if not name.startswith("torch.") or kind not in stages.ACTIVATIONS:
        known = one_of(stages.ACTIVATIONS)
        raise settings.error(f"{key} {name} is not supported; it must be PyTorch's {known}")
    return stages.ACTIVATIONS[kind]
