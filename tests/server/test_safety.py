"""Bad requests, bad clients, and the process's start and end."""

import asyncio
import concurrent.futures
import contextlib
import json
import signal
import socket
import threading
import time

import openai
import pytest
from starlette.testclient import TestClient

from configs.parse import parse
from infer import serve
from infer.server.app import make_app
from infer.server.bodies import CompletionBody
from infer.server.preparing import Preparer
from infer.server.served import defaults_of
from infer.server.service import Service
from models.files.json_config import Settings
from tests.server.servers import CONTEXT, HELLO, KEY, TOOLS, serving

LONG = {"prompt": "a", "max_tokens": CONTEXT, "ignore_eos": True}
IMAGE = {"type": "image_url", "image_url": {"url": "picture.png"}}
UNENFORCEABLE = {"type": "json_schema", "json_schema": {"schema": {"not": {}}, "strict": True}}
DEEP_CALLS = [{"function": {"arguments": "[" * n + "]" * n}} for n in (900, 5000, 50_000)]
BAD_COMPLETIONS = [
    ({"prompt": None}, "prompt"),
    ({"prompt": []}, "prompt"),
    ({"prompt": [[]]}, "prompt"),
    ({"prompt": [1, "a"]}, "prompt"),
    ({"prompt": [[1], [[2], 3]]}, "prompt"),
    ({"prompt": [10**30]}, "prompt"),
    ({"prompt": [384]}, "prompt"),
    ({"prompt": [True]}, "prompt"),
    ({"prompt": {"file": "x"}}, "prompt"),
    ({"prompt": [5] * CONTEXT}, "prompt"),
    ({"prompt": "a" * 10**6}, "prompt"),
    ({"prompt": ["a"] * 1025}, "prompt"),
    ({"prompt": [5] * 4000, "n": 16, "echo": True, "logprobs": 20}, "logprobs"),
    ({"n": 129}, "n"),
    ({"n": 17}, "n"),
    ({"best_of": 2}, "best_of"),
    ({"suffix": "a"}, "suffix"),
    ({"max_tokens": -1}, "max_tokens"),
    ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens"),
    ({"temperature": "hot"}, "temperature"),
    ({"temperature": float("nan")}, "temperature"),
    ({"top_p": 1.5}, "top_p"),
    ({"logprobs": 21}, "logprobs"),
    ({"logit_bias": {"999": 1}}, "logit_bias"),
    ({"logit_bias": {"a": 1}}, "logit_bias"),
    ({"logit_bias": {"9" * 5000: 1}}, "logit_bias"),
    ({"stop": [1]}, "stop"),
    ({"prompt": "ab " * 10**6}, "prompt"),
    ({"regex": "(", "stop": "a"}, "regex"),
    ({"regex": "a", "choices": ["b"]}, "choices"),
    ({"min_tokens": 17}, "min_tokens"),
    ({"response_format": UNENFORCEABLE}, "response_format"),
    ({"max_tokenz": 1}, "max_tokenz"),
]
BAD_CHATS = [
    ({"messages": []}, "messages"),
    ({"messages": [{"role": "king", "content": "a"}]}, "messages[0].role"),
    ({"messages": [{"role": "user"}]}, "messages"),
    ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages"),
    *(({"messages": [{"role": "assistant", "tool_calls": [x]}]}, "messages") for x in DEEP_CALLS),
    ({"chat_template": "{{ 1 }}"}, "chat_template"),
    ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
    ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
    ({"top_logprobs": 1}, "top_logprobs"),
    ({"tools": [{"type": "function", "function": {"name": '"'}}]}, "tools[0].function.name"),
    ({"tools": TOOLS * 2}, "tools"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"tools": TOOLS[:1], "tool_choice": TOOLS[1]}, "tool_choice"),
    ({"response_format": UNENFORCEABLE}, "response_format"),
    ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
]


def error_of(reply):
    status, text = reply
    error = json.loads(text)["error"]
    assert {*error} == {"message", "type", "param", "code"}
    return status, error["param"]


@contextlib.contextmanager
def raw_request(server, body, length=None):
    """Its client reads only when told to."""
    data = json.dumps(body)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEY}\r\n"
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", server.port))
        connection.sendall(f"{head}Content-Length: {length or len(data)}\r\n\r\n{data}".encode())
        yield connection


def test_a_bad_request_names_its_field_and_disturbs_no_other(server):
    options = {"model": "tiny", "prompt": "a", "temperature": 0, "max_tokens": 200}
    stream = server.client.completions.create(stream=True, **options)
    for path, good, cases in (
        ("/v1/completions", {"prompt": "a"}, BAD_COMPLETIONS),
        ("/v1/chat/completions", {"messages": HELLO, "stream": True}, BAD_CHATS),
    ):
        errors = [error_of(server.send(path, good | change)) for change, _ in cases]
        assert errors == [(400, field) for _, field in cases]
    alone = server.client.completions.create(**options).choices[0].text
    assert "".join(chunk.choices[0].text for chunk in stream) == alone


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff", b"[" * 10**5, b'{"prompt": "\\ud800"}'], ids=len
)
def test_a_body_that_is_no_object(body, server):
    assert error_of(server.send("/v1/completions", body)) == (400, None)


def test_a_long_stop_string_is_told_the_limit(server):
    assert (
        "at most 256 char" in server.send("/v1/completions", {"prompt": "a", "stop": "a" * 257})[1]
    )


@pytest.mark.parametrize("earlier", [b"", b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"])
def test_headers_that_never_end(earlier, server):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        if earlier:
            connection.sendall(earlier)
            assert b" 200 " in connection.recv(999)
        connection.sendall(b"GET /health HTTP/1.1\r\n")
        with pytest.raises(ConnectionError):
            for _ in range(300):
                connection.sendall(b"A: b\r\n")
                time.sleep(0.1)


def client_with(*flags):
    """It calls the app in this process. A request that is let in finds the model still loading."""
    access = parse(serve.Command, "serve", flags).access
    return TestClient(make_app(Service(1), access, 1), "http://127.0.0.1:8000")


@pytest.mark.parametrize(
    ("flags", "headers", "status"),
    [
        ([], {}, 503),
        *(([], {"Host": host}, 503) for host in ("LocalHost:8000", "[::1]:1", "192.0.2.7")),
        ([], {"Origin": "http://127.0.0.1:8000"}, 503),
        *(([], {"Origin": x}, 403) for x in ("https://a.example", "null", "http://127.0.0.1:3000")),
        ([], {"Host": "a.example:8000", "Origin": "http://a.example:8000"}, 403),
        ([], {"Host": "localhost.a.example"}, 403),
        (["--host=0.0.0.0"], {"Host": "a.example"}, 403),
        (["--allowed_hosts=b", "--allowed_hosts=*.Example"], {"Host": "a.example:1"}, 503),
        (["--allowed_origins=https://a.example/"], {"Origin": "https://a.example"}, 503),
        (["--allowed_origins=https://a.example"], {"Origin": "https://b.example"}, 403),
        (["--api_key=k"], {"Host": "a.example", "Authorization": "Bearer k"}, 503),
        (["--api_key=k"], {"Origin": "https://a.example", "Authorization": "Bearer k"}, 403),
    ],
    ids=str,
)
def test_web_pages_are_refused_unless_they_are_named(flags, headers, status):
    headers = {"Content-Type": "text/plain"} | headers
    reply = client_with(*flags).post("/v1/completions", content=b'{"prompt": "a"}', headers=headers)
    assert reply.status_code == status


def test_an_allowed_page_passes_the_browsers_preflight_without_the_key():
    asked = {"Origin": "https://a.example", "Access-Control-Request-Method": "POST"}
    asked["Access-Control-Request-Headers"] = "authorization"
    client = client_with("--api_key=k", "--allowed_origins=https://a.example")
    reply = client.options("/v1/completions", headers=asked)
    assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (
        200,
        asked["Origin"],
    )


@pytest.mark.parametrize(
    "slow", [{"user": "a" * 300_000}, {"response_format": UNENFORCEABLE}], ids=[*"ab"]
)
def test_slow_requests_hold_up_no_small_one(slow):
    preparer, released = Preparer(), threading.Event()

    def prepared(fields, work):
        content = json.dumps({"prompt": "a", **fields}).encode()
        return asyncio.ensure_future(preparer.run(CompletionBody, content, lambda _: work()))

    async def both():
        blocked = [prepared(slow, lambda: released.wait(60)) for _ in range(40)]
        await asyncio.sleep(0.1)
        await prepared({}, released.set)
        return await asyncio.gather(*blocked)

    assert all(asyncio.run(both()))


def test_a_body_with_a_bom(server):
    assert server.send("/v1/completions", b'\xef\xbb\xbf{"prompt":\r\n"a"}')[0] == 200


def test_the_key_guards_all_but_health(server):
    for path in "/v1/models", "/v1/completions", "/metrics", "/docs", "/health/", "//health":
        assert error_of(server.send(path, key=None)) == (401, None)
        assert error_of(server.send(path, key="7")) == (401, None)
    assert server.send("/health", key=None)[0] == 200
    assert error_of(server.send("/docs")) == (404, None)
    assert error_of(server.send("/v1/completions")) == (405, None)
    assert error_of(server.send("/v1/completions", {"prompt": "a", "model": "b"})) == (404, "model")


def test_a_body_that_is_too_large_or_never_comes(server):
    for length, status in (2**22 + 1, b" 413 "), (100, b" 408 "):
        with raw_request(server, {}, length) as connection:
            assert status in connection.recv(100)


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_it(stream, server):
    before = server.metric("requests_finished_total", reason="cancelled")
    with raw_request(server, LONG | {"n": 16, "stream": stream}):
        server.until("requests_waiting", 12)
        assert server.metric("cache_pages_used") >= server.metric("requests_running") == 4
        with pytest.raises(openai.RateLimitError, match="full, at 16"):
            server.client.completions.create(model="tiny", prompt="a")
    server.until("requests_finished_total", before + 16, reason="cancelled")
    server.until("cache_pages_used", 0)
    assert server.metric("requests_waiting") == 0


def test_a_client_that_stops_reading_is_dropped(server):
    before = server.metric("requests_finished_total", reason="cancelled")
    with raw_request(server, LONG | {"n": 16, "stream": True, "logprobs": 20}):
        server.until("requests_finished_total", before + 16, reason="cancelled")
        server.until("cache_pages_used", 0)


@pytest.mark.slow
def test_health_waits_for_the_warm_up_and_sigterm_for_the_requests(folder):
    patch = "own = serve.Engine.warm_up\n"
    patch += "serve.Engine.warm_up = lambda *a, **k: (own(*a, **k), input())"
    with serving(folder, "--cache_tokens", "8192", patch=patch) as server:
        assert server.send("/health")[0] == server.send("/v1/completions", LONG)[0] == 503
        print(file=server.process.stdin, flush=True)
        server.wait_for("Ready")
        assert server.send("/health")[0] == 200
        with concurrent.futures.ThreadPoolExecutor() as pool:
            reply = pool.submit(server.send, "/v1/completions", LONG | {"max_tokens": 1000})
            server.until("requests_running", 1)
            server.process.send_signal(signal.SIGTERM)
        assert json.loads(reply.result()[1])["usage"]["completion_tokens"] == 1000
        assert server.process.wait() == 0


@pytest.mark.slow
def test_when_the_engine_dies_requests_fail_and_the_process_exits(folder):
    patch = """
from infer.engine.device.runner import Runner
def launch(self, packed, own=Runner.launch):
    if len(packed.outputs) > 1:
        raise MemoryError("the device is lost")
    return own(self, packed)
Runner.launch = launch
"""
    with serving(folder, "--cache_tokens", "8192", patch=patch) as server:
        server.wait_for("Ready")
        stream = server.client.completions.create(
            model="tiny", prompt="", stream=True, extra_body=LONG
        )
        next(stream)
        assert error_of(server.send("/v1/completions", LONG)) == (500, None)
        with pytest.raises(openai.APIError, match="the engine has stopped"):
            list(stream)
        assert server.process.wait() == 1
        assert server.process.stderr.read() == "error: the device is lost\n"


def test_bad_flags_are_refused_before_the_model_loads():
    assert parse(serve.Command, "serve", ["--config", "smollm2"]).host == "127.0.0.1"
    assert parse(serve.Command, "serve", ["--api_key", "null"]).key == "null"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, message in (
            (["--port", str(taken.getsockname()[1])], "already in use"),
            (["--port", "70000"], "port must be"),
            (["--api_key", ""], "the API key is empty"),
            (["--allowed_origins", "localhost:3000"], "takes one SCHEME://HOST"),
            (["--allowed_hosts", "a:80"], "one name with no port"),
            (["--max_queue", "0"], "max_queue must be positive"),
        ):
            with pytest.raises(SystemExit, match=message):
                serve.main(["--model", "absent", *flags])


def test_defaults_from_generation_config():
    def defaults(**values):
        return defaults_of(Settings(values, "file"))

    assert defaults(top_p=None) == {"temperature": 1}
    assert defaults(do_sample=False, temperature=0.6) == {"temperature": 0}
    with pytest.raises(ValueError, match="file: top_p must be"):
        defaults(top_p=2)
