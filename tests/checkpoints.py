"""The tiny checkpoints in fixtures/, and ways to vary them."""

import json
import shutil
import string
from pathlib import Path

import ml_dtypes
import numpy as np
import tokenizers
from safetensors.numpy import load_file, save_file

FIXTURES = Path(__file__).parent / "fixtures"
CHECKPOINTS = FIXTURES / "checkpoints"
QUANTIZED = FIXTURES / "quantized"
TEMPLATE = "{% for m in messages %}{{ m.role[0] }} {{ m.content }}{{ eos_token }}{% endfor %}a "


def copy_checkpoint(name, parent, within=CHECKPOINTS):
    return shutil.copytree(within / name, parent / name)


def edit_json(path, edit):
    values = json.loads(path.read_text()) if path.exists() else {}
    edit(values)
    path.write_text(json.dumps(values))


def with_tokenizer(name, parent, within=CHECKPOINTS):
    """A checkpoint whose 48 embeddings are more than its 28 tokens: space, a to z and <end>."""
    folder = copy_checkpoint(name, parent, within)
    letters = {letter: i for i, letter in enumerate(" " + string.ascii_lowercase)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def with_drafting_head(name, parent):
    """A Qwen3.5 or a GLM whose head is right at times, since it has a copy of the last layer."""
    folder = with_tokenizer(name, parent)
    tensors = load_file(folder / "model.safetensors")
    rng = np.random.default_rng(0)
    embedding = tensors["model.embed_tokens.weight"].astype(np.float32)
    width = embedding.shape[1]
    new = {
        # With a large embedding, the last token matters most.
        "model.embed_tokens.weight": 2 * embedding / embedding.std(),
        "mtp.fc.weight": 2 * np.eye(width, 2 * width) + rng.normal(0, 0.08, (width, 2 * width)),
        "mtp.pre_fc_norm_embedding.weight": rng.normal(0, 0.1, width),
        "mtp.pre_fc_norm_hidden.weight": rng.normal(0, 0.1, width),
        "mtp.norm.weight": tensors["model.norm.weight"] + rng.normal(0, 0.05, width),
    }
    # The head has nothing like the first layer, so that layer is made to add little.
    for key, w in tensors.items():
        if ".layers.0." in key and key.endswith(
            ("out_proj.weight", "o_proj.weight", "down_proj.weight")
        ):
            new[key] = w.astype(np.float32) / 8
    tensors |= {key: w.astype(ml_dtypes.bfloat16) for key, w in new.items()}
    tensors |= {key.replace("model.layers.1.", "mtp.layers.0."): w for key, w in tensors.items()}
    if name == "glm4":  # It stores the head as one more layer, with copies of the two tables.
        names = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm"}
        names |= {"norm": "shared_head.norm"}
        for own, stored in names.items():
            w = tensors.pop(f"mtp.{own}.weight").astype(np.float32)
            tensors[f"model.layers.2.{stored}.weight"] = w + own.startswith("pre_fc")
        tensors = {key.replace("mtp.layers.0.", "model.layers.2."): w for key, w in tensors.items()}
        tensors["model.layers.2.embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
        tensors["model.layers.2.shared_head.head.weight"] = tensors["lm_head.weight"]
    save_file(tensors, folder / "model.safetensors")
    return folder


def with_chat(name, parent):
    folder = with_tokenizer(name, parent)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "tokenizer_config.json").write_text('{"eos_token": {"content": "<end>"}}')
    return folder
