"""A tiny chat model that can write any bytes, and server processes on loopback."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import anthropic
import openai
import tokenizers
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import random_llama
from tests import tokenizer_cases
from tests.checkpoints import edit_json

ROOT = Path(__file__).parent.parent.parent
KEY, CONTEXT = "007", 4096
HERMES = """{% if tools %}Call {{ tools | tojson }} in <tool_call></tool_call>{% endif %}
{%- for m in messages %}[{{ m.role }}] {{ m.content }}
{%- for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
{{- eos_token }}{% endfor %}[assistant]
{%- if enable_thinking is true %}<think>{% endif %}
{%- if enable_thinking is false %}<think></think>{% endif %}"""
LLAMA = """{% if tools %}Write {"name": ..., "parameters": ...} for
{{ tools | map(attribute="function.name") | join }}{% endif %}
{%- for m in messages %}[{{ m.role }}] {{ m.content }}{% endfor %}[assistant]"""
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>"]
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 6},
        "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "maxItems": 3},
    },
    "$defs": {"day": {"type": "integer", "minimum": 1, "maximum": 31}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "time"}},
]
HELLO = [{"role": "user", "content": "hello"}]
# The command, with few and small buckets.
LAUNCHER = """
import sys, jax
from infer import serve
from infer.engine.device import capacity
jax.config.update("jax_disable_most_optimizations", True)
capacity.buckets = lambda *_: capacity.Buckets((4,), (32,), (2,), 3)
{patch}
serve.main(sys.argv[1:])
"""


def checkpoint(parent, template=HERMES):
    """Its tags are special tokens, which a server must not lose."""
    backend = tokenizers.Tokenizer.from_file(str(tokenizer_cases.FOLDER / "byte-level.json"))
    backend.add_special_tokens(TAGS)
    sizes = {"width": 32, "mlp_width": 32, "heads": 2, "kv_heads": 1, "head_dim": 16}
    config = random_llama.resized(1, vocabulary=384, context=CONTEXT, tied=False, **sizes)
    folder = random_llama.write(config, parent / "tiny")
    backend.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_cases.PLAIN))
    defaults = {"do_sample": True, "temperature": 0.5, "top_k": 3}
    edit_json(folder / "generation_config.json", lambda values: values.update(defaults))
    return folder


def favouring(engine, **biases):
    tags = {"call": "<tool_call>", "end_think": "</think>", "think": "<think>", "eos": "</s>"}
    return {engine.tokenizer.backend.token_to_id(tags[tag]): x for tag, x in biases.items()}


def thinking_briefly(engine):
    """Options under which the model opens its thinking, and soon closes it."""
    biases = favouring(engine, end_think=3, think=8)
    return {"temperature": 1, "top_k": 0, "frequency_penalty": 2, "logit_bias": biases, "seed": 0}


class Server:
    def __init__(self, process):
        self.process = process
        self.port = int(re.search(r":(\d+)/v1", self.wait_for("Listening"))[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=self.url, api_key=KEY, max_retries=0)

    def wait_for(self, start):
        seen = []
        for line in self.process.stderr:
            if line.startswith(start):
                return line
            seen.append(line)
        raise AssertionError("".join(seen))

    def send(self, path, body=None, key=KEY):
        """Returns the status and the text."""
        data = json.dumps(body).encode() if isinstance(body, dict | list) else body
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        try:
            reply = urllib.request.urlopen(urllib.request.Request(self.url + path, data, headers))
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            return reply.status, reply.read().decode()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.send("/metrics")[1])
        samples = (each for family in families for each in family.samples)
        return sum(s.value for s in samples if (s.name, s.labels) == (f"pallas_{name}", labels))

    def until(self, name, value, **labels):
        while self.metric(name, **labels) != value:  # The test's timeout ends it.
            time.sleep(0.02)


@contextlib.contextmanager
def serving(folder, *flags, patch="", cache=None):
    command = [sys.executable, "-c", LAUNCHER.format(patch=patch), "--model", str(folder)]
    command += ["--name", "tiny", "--port", "0", "--dtype", "float32", *flags]
    environment = os.environ | {
        "PALLAS_KERNELS_API_KEY": KEY,
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": str(cache or folder.parent / "compiled"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "TF_CPP_MIN_LOG_LEVEL": "3",
    }
    options = {"cwd": ROOT, "env": environment, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, stdin=subprocess.PIPE, **options) as process:
        try:
            yield Server(process)
        finally:
            process.kill()
