"""The command `python -m infer.serve`."""

import dataclasses
import ipaddress
import os
import re
from collections.abc import Sequence
from typing import Any

import jax

if __name__ == "__main__":
    from pallas_kernels.shadowing import exit_if_hidden

    exit_if_hidden()

from configs.command import implementation, note, plain_errors
from configs.parse import parse, several
from infer.engine.api import Engine
from infer.engine.device.capacity import check_cache_tokens
from infer.server import process
from infer.server.access import Access
from infer.server.served import defaults_of

_KEY_VARIABLE = "PALLAS_KERNELS_API_KEY"


@dataclasses.dataclass(frozen=True)
class Command:
    """Serves a language model through OpenAI's and Anthropic's APIs.

    Args:
      model: A Hugging Face hub id, or a folder.
      name: What requests call the model; by default the same as --model.
      host: The address to listen on. 0.0.0.0 lets other machines connect.
      port: The port to listen on; 0 takes a free one.
      api_key: Guards every route but /health. By default it is that variable, if it is set.
      allowed_hosts: A further name by which clients may reach it, such as *.example.com. Addresses,
        localhost and this machine's name always serve. Repeat the flag for several.
      allowed_origins: A web page that may call it, such as http://localhost:3000, or * for all.
        Repeat the flag for several.
      dtype: bfloat16, float16 or float32; auto suits the device.
      quantize: int8, int4 or fp8, to round the weights as they load. Join activations, cache or
        head to it with +, or give those alone, to round them too.
      adapter: A LoRA adapter to put on the model: a hub id, or a folder.
      implementation: auto, pallas (the kernels, or an error), interpret or xla.
      cache_tokens: The size of the KV cache; by default it follows the free memory.
      max_queue: The most choices that may run or wait. Requests beyond them get a 429.
      client_timeout: Seconds in which a client must send its headers, its body, or read its reply.
      speculate: ngram, or a draft model with the same vocabulary, to check several tokens a step.
      tensor_parallel: How many of this host's GPUs share the model and the cache.
    """

    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct"
    name: str = ""
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str = f"${_KEY_VARIABLE}"
    allowed_hosts: str | tuple[str, ...] = ()
    allowed_origins: str | tuple[str, ...] = ()
    dtype: str = "auto"
    quantize: str | None = None
    adapter: str = ""
    implementation: str = "auto"
    cache_tokens: int | None = None
    max_queue: int = 4096
    client_timeout: float = 30
    speculate: str = ""
    tensor_parallel: int = 1

    @property
    def key(self) -> str | None:
        key = os.environ.get(_KEY_VARIABLE) if self.api_key == Command.api_key else self.api_key
        return key and key.strip()

    @property
    def access(self) -> Access:
        hosts = tuple(each.lower() for each in several(self.allowed_hosts))
        origins = tuple(each.lower().rstrip("/") for each in several(self.allowed_origins))
        for name in hosts:
            if not name or {*name} & {*":/, "}:
                raise ValueError(f"allowed_hosts takes one name with no port, not {name!r}")
        for origin in origins:
            if not re.fullmatch(r"\*|[\w+.-]+://[^/*, ]+", origin):
                raise ValueError(f"allowed_origins takes one SCHEME://HOST[:PORT], not {origin!r}")
        if hosts or self.key is None:
            hosts = *hosts, self.host.lower()
        return Access(self.key, hosts, origins)

    def check(self) -> None:
        check_cache_tokens(self.cache_tokens)
        if self.key == "":  # As from a shell variable that was never set.
            raise ValueError(f"the API key is empty; set --api_key or ${_KEY_VARIABLE}, or neither")
        if not self.host:
            raise ValueError("host is empty; 0.0.0.0 listens on every address")
        if not 0 <= self.port < 2**16:
            raise ValueError(f"port must be 0 to 65535, not {self.port}")
        for name in "max_queue", "client_timeout":
            if not 0 < (value := getattr(self, name)) < 2**31:
                raise ValueError(f"{name} must be positive and finite, not {value}")


def main(arguments: Sequence[str] | None = None) -> None:
    with plain_errors():
        command = parse(Command, "serve", arguments)
        command.check()
        with implementation(command.implementation):
            _run(command)


def _run(command: Command) -> None:
    access = command.access
    listener = process.listen(command.host, command.port)
    name = command.name or command.model
    host, port, *_ = listener.getsockname()
    if command.key is None and not ipaddress.ip_address(host).is_loopback:
        note(f"warning: anyone who reaches {host} can use this server; set --api_key")
    url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
    note(f"Listening on {url}")
    process.serve(
        listener,
        lambda: _load(command),
        name,
        access=access,
        max_queue=command.max_queue,
        client_timeout=command.client_timeout,
        on_ready=lambda: note(f"Ready: serving {name} on {url}"),
    )


def _load(command: Command) -> tuple[Engine, dict[str, Any]]:
    note(f"Loading {command.model} on {jax.devices()[0].device_kind}")
    engine = Engine.load(
        command.model,
        command.dtype,
        command.quantize,
        adapter=command.adapter,
        cache_tokens=command.cache_tokens,
        speculate=command.speculate,
        tensor_parallel=command.tensor_parallel,
    )
    defaults = defaults_of(engine.tokenizer.generation)
    if engine.warning:
        note(engine.warning)
    note("Compiling")
    return engine, defaults


if __name__ == "__main__":
    main()
