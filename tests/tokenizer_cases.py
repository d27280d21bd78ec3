"""Tokenizers as checkpoints have them, and texts, to compare with transformers."""

import json
import shutil
import zlib
from pathlib import Path

FOLDER = Path(__file__).parent / "fixtures" / "tokenizers"
TEMPLATE = """{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}
{%- endfor %}<turn>[assistant]"""
PROMPTS = [
    "the old price",
    " the  price\n",
    "a</s>b </s> c<s>",
    "é 東京 🙂 12345",
    "x <turn> y<new>z",
]
CHAT = [{"role": "user", "content": "the price?"}, {"role": "assistant", "content": " old\n"}]
# Prose, then long stretches with no space, then long runs of one kind of character.
LONG = (
    "".join(f"The old price of item {i * i},  is </s> lower.\n\n" for i in range(1000))
    + "東京の価格は安い。" * 5000
    + "".join(str(i * i) for i in range(9000))
    + " " * 40_001
    + "end"
)

NAMES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
PLAIN = NAMES | {"tokenizer_class": "PreTrainedTokenizerFast"}
LLAMA = {"tokenizer_class": "LlamaTokenizer"}
TURN = {"content": "<turn>", "special": True, "lstrip": True, "rstrip": True, "normalized": False}
# The layout of tokenizer.json, the model's type, tokenizer_config.json, and any other files.
CASES = {
    "byte-level": ("byte-level", "llama", PLAIN, {}),
    "byte-level, named Llama": ("byte-level", "llama", NAMES | LLAMA, {}),
    "metaspace": ("metaspace", "llama", PLAIN, {}),
    "prepend": ("prepend", "llama", PLAIN, {}),
    "prepend, not legacy": ("prepend", "llama", NAMES | LLAMA | {"legacy": False}, {}),
    "prepend, legacy": ("prepend", "llama", NAMES | LLAMA | {"legacy": True}, {}),
    "prepend, the class's defaults": ("prepend", "llama", LLAMA, {}),
    "prepend, no class": ("prepend", "llama", NAMES, {}),
    "prepend, no prefix space": ("prepend", "llama", LLAMA | {"add_prefix_space": False}, {}),
    "prepend, of Mistral": ("prepend", "mistral", NAMES | LLAMA | {"legacy": False}, {}),
    "prepend, of Phi-3": ("prepend", "phi3", NAMES | LLAMA | {"legacy": False}, {}),
    "a token only in the config": (
        "metaspace",
        "llama",
        PLAIN | {"eos_token": "<turn>", "added_tokens_decoder": {"367": TURN}},
        {"special_tokens_map": NAMES},
    ),
    "older files": (
        "byte-level",
        "llama",
        PLAIN,
        {
            "special_tokens_map": {"eos_token": {"content": "<turn>"}},
            "added_tokens": {"<new>": 330},
        },
    ),
    "further special tokens": (
        "byte-level",
        "llama",
        PLAIN | {"pad_token": "<new>", "additional_special_tokens": ["<turn>"]},
        {},
    ),
}


def written(name, folder):
    layout, model_type, settings, others = CASES[name]
    shutil.copyfile(FOLDER / f"{layout}.json", folder / "tokenizer.json")
    files = {"config": {"model_type": model_type}, "tokenizer_config": settings, **others}
    for file, values in files.items():
        (folder / f"{file}.json").write_text(json.dumps(values))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def digest(ids):
    return [len(ids), zlib.crc32(json.dumps(ids).encode())]
