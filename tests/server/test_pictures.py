"""The three chat routes take pictures, as data: URLs only."""

import json

import pytest

from tests.checkpoints import copy_checkpoint
from tests.infer.engines import exact_arithmetic, small_engine  # noqa: F401
from tests.picture_chats import TOWERS, data_url, picture, user
from tests.server import servers

pytestmark = pytest.mark.slow


def bodies(url):
    """The same request for each route."""
    text = {"type": "text", "text": "a bee"}
    source = {"type": "url", "url": url}
    if url.startswith("data:"):
        source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}

    def asking(image, text=text):
        return [{"role": "user", "content": [image, text]}]

    chat = asking({"type": "image_url", "image_url": {"url": url}})
    items = asking({"type": "input_image", "image_url": url}, text | {"type": "input_text"})
    blocks = asking({"type": "image", "source": source})
    return {
        "chat/completions": {"messages": chat, "max_tokens": 8},
        "responses": {"input": items, "max_output_tokens": 8},
        "messages": {"messages": blocks, "max_tokens": 8},
    }


def test_each_route_gives_the_engines_answer_and_opens_nothing(tmp_path):
    folder = copy_checkpoint("smolvlm", tmp_path, TOWERS)
    image = picture(1300, 1200)  # Its body is over the limit for text.
    image.resize((9, 9)).save(tmp_path / "private.png")
    expected = small_engine(folder).chat([user(image, "a bee")], max_new_tokens=8).text
    assert expected.strip()
    with servers.serving(folder, "--cache_tokens", "1024") as server:
        server.wait_for("Ready")
        for route, body in bodies(data_url(image)).items():
            status, reply = server.send(f"/v1/{route}", body | {"temperature": 0})
            assert status == 200 and json.dumps(expected.strip())[1:-1] in reply, reply
        for url in f"{server.url}/health", str(tmp_path / "private.png"):
            for route, body in bodies(url).items():
                status, reply = server.send(f"/v1/{route}", body)
                assert status == 400 and "no address is fetched and no path" in reply, reply
        for route, body in bodies(data_url(b"not a picture")).items():
            status, reply = server.send(f"/v1/{route}", body)
            assert status == 400 and "picture 1 is not an image" in reply, reply
