"""The command `python -m infer.serve`."""

import contextlib
import dataclasses
import functools
import ipaddress
import os
import re
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp

if __name__ == "__main__":
    from pallas_kernels.shadowing import exit_if_hidden

    exit_if_hidden()

from configs.command import implementation, note, plain_errors
from configs.parse import parse, several
from infer.encoder.api import Encoder
from infer.engine.api import Engine
from infer.engine.device.capacity import check_cache_tokens
from infer.server import process
from infer.server.access import Access
from infer.server.catalog import Catalog, ServedEncoder
from infer.server.served import Served, defaults_of
from models.encoder.folder import is_encoder

_KEY_VARIABLE = "PALLAS_KERNELS_API_KEY"
_ENGINE_FLAGS = "quantize", "adapter", "cache_tokens", "speculate", "tensor_parallel", "pictures"
_PICTURES = "on", "ready", "off"


@dataclasses.dataclass(frozen=True)
class Command:
    """Serves a language model, encoders or both, through OpenAI's and Anthropic's APIs.

    Args:
      model: A language model or an encoder: a Hugging Face hub id, or a folder.
      embedding_model: An embedding model or a reranker to serve beside it, under this same name.
        Repeat the flag for several.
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
      max_queue: The most choices, or requests to encoders, that may run or wait. More get a 429.
      client_timeout: Seconds in which a client must send its headers, its body, or read its reply.
      speculate: What drafts tokens: ngram, mtp (the checkpoint's own head) or a smaller model.
      tensor_parallel: How many of this host's GPUs share the model and the cache.
      pictures: For a model with a vision tower. With on, its programs compile when a picture first
        needs them, and with ready at start-up. With off it stays unloaded.
    """

    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct"
    embedding_model: str | tuple[str, ...] = ()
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
    pictures: str = "on"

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

    @property
    def names(self) -> tuple[str, ...]:
        """What requests call the model, and each encoder beside it."""
        return self.name or self.model, *several(self.embedding_model)

    def check(self) -> None:
        if len({*self.names}) < len(self.names):
            raise ValueError(f"two models have the same name: {', '.join(self.names)}")
        check_cache_tokens(self.cache_tokens)
        if self.pictures.lower() not in _PICTURES:
            raise ValueError(f"pictures must be on, ready or off, not {self.pictures!r}")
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
    host, port, *_ = listener.getsockname()
    if command.key is None and not ipaddress.ip_address(host).is_loopback:
        note(f"warning: anyone who reaches {host} can use this server; set --api_key")
    url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
    note(f"Listening on {url}")
    process.serve(
        listener,
        lambda: _load(command),
        access=access,
        max_queue=command.max_queue,
        client_timeout=command.client_timeout,
        on_ready=lambda: note(f"Ready: serving {', '.join(command.names)} on {url}"),
    )


def _load(command: Command) -> Catalog:
    name, *others = command.names
    if is_encoder(command.model):
        for flag in _ENGINE_FLAGS:
            if getattr(command, flag) != getattr(Command, flag):
                raise ValueError(f"{command.model} is an encoder, which takes no --{flag}")
        first = _load_encoder(command, command.model, name)
        return Catalog(None, (first, *(_load_encoder(command, each, each) for each in others)))
    encoders = tuple(_load_encoder(command, each, each) for each in others)
    with _room_kept_for(encoders):
        return Catalog(_load_generator(command, name), encoders)


def _load_encoder(command: Command, source: str, name: str) -> ServedEncoder:
    note(f"Loading and compiling {source} on {jax.devices()[0].device_kind}")
    encoder = Encoder.load(source, command.dtype)
    encoder.warm_up()
    return ServedEncoder(name, encoder, functools.partial(implementation, command.implementation))


@contextlib.contextmanager
def _room_kept_for(encoders: Sequence[ServedEncoder]) -> Iterator[None]:
    """Occupies the GPU's memory that their batches need, while the KV cache takes what is free."""
    sizes = [each.encoder.runner.working_bytes() for each in encoders]
    held = [jnp.zeros(size, jnp.uint8) for size in sizes if jax.default_backend() != "cpu"]
    jax.block_until_ready(held)
    yield


def _load_generator(command: Command, name: str) -> Served:
    note(f"Loading {command.model} on {jax.devices()[0].device_kind}")
    engine = Engine.load(
        command.model,
        command.dtype,
        command.quantize,
        adapter=command.adapter,
        cache_tokens=command.cache_tokens,
        speculate=command.speculate,
        tensor_parallel=command.tensor_parallel,
        pictures=command.pictures.lower() != "off",
    )
    defaults = defaults_of(engine.tokenizer.generation)
    if engine.warning:
        note(engine.warning)
    note("Compiling")
    return Served(name, engine, defaults, command.pictures.lower() == "ready")


if __name__ == "__main__":
    main()
