"""The tiny checkpoints in fixtures/, and ways to vary them."""

import json
import shutil
import string
from pathlib import Path

import tokenizers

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


def with_chat(name, parent):
    folder = with_tokenizer(name, parent)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "tokenizer_config.json").write_text('{"eos_token": {"content": "<end>"}}')
    return folder
