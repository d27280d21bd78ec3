"""Pictures in chats, on tiny checkpoints of each family with a vision tower."""

import functools
import json
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont
from safetensors.numpy import load_file

import pallas_kernels as pk
from infer import Engine, generate
from infer.chat import pictures
from infer.data import prompts, results
from infer.engine.device import picture_table, tower
from tests.checkpoints import copy_checkpoint, edit_json
from tests.hub import first_served
from tests.infer.engines import assert_same, counts, exact_arithmetic, small_engine  # noqa: F401
from tests.models.test_checkpoints import edit_tensors
from tests.picture_chats import TOWERS, chat, data_url, picture, user
from tests.support import KERNEL, ON_GPU, runs_attention, two_devices

FAMILIES = sorted(folder.name for folder in TOWERS.iterdir())
LETTERS = 29


@functools.cache
def engine_of(name):
    return small_engine(TOWERS / name, cache_tokens=1024)


def only_letters(engine):
    return {"logit_bias": dict.fromkeys(range(LETTERS, engine.tokenizer.size), -100)}


def assert_as_transformers(engine, name, tolerance=2e-4):
    expected = load_file(TOWERS / name / "expected.safetensors")
    result = engine.chat(chat(), max_new_tokens=12, logprobs=0, **only_letters(engine))
    assert result.token_ids == expected["tokens"].tolist()
    np.testing.assert_allclose(result.logprobs, expected["logprobs"], atol=tolerance)


@pytest.mark.rotated
@pytest.mark.sample(1)
@pytest.mark.parametrize("name", FAMILIES)
def test_tokens_and_log_probabilities_are_transformers(name):
    expected = load_file(TOWERS / name / "expected.safetensors")
    engine = engine_of(name)
    assert engine.tokenize(chat()) == expected["prompt"].tolist()
    scored = engine.chat(chat(), prompt_logprobs=True, max_new_tokens=1)
    # Rounding moves one of Qwen3.5's tokens by 8e-5 on a CPU, and by 2.5e-4 on a GPU.
    atol = 5e-4 if ON_GPU and name == "qwen3.5" else 2e-4
    np.testing.assert_allclose(scored.prompt_logprobs, expected["prompt_logprobs"], atol=atol)
    assert_as_transformers(engine, name)  # This reuses the prefix.


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4", pytest.param("qwen3.5", marks=pytest.mark.rotated)])
def test_in_a_crowd_each_chat_gets_what_it_gets_alone(name, monkeypatch):
    """The cache, the table of embeddings and that of pixels are all too small for the crowd."""
    random = np.random.default_rng(0)
    images = [picture(*random.integers(8, 60, 2), seed) for seed in range(3)]
    images.append(picture(*images[0].size, 9))  # The same size, and so the same tokens.
    chats = [[user("a" * 50, image, "b" * 20)] for image in images]
    chats += [[user(images[1], images[2], "c")], [user("a" * 50, images[0], "d")], [user("ab")]]
    options = {"max_new_tokens": 20, "logprobs": 0, "temperature": 1, "seed": 0}
    alone = [engine_of(name).chat(each, **options) for each in chats]
    assert alone[0].logprobs[0] != pytest.approx(alone[3].logprobs[0], abs=1e-3)
    monkeypatch.setattr(picture_table, "_KEPT_TOKENS", 1)
    monkeypatch.setattr(pictures, "_KEPT_BYTES", 1)
    engine = small_engine(TOWERS / name, cache_tokens=320)
    for _ in range(2):
        assert_same(engine.chat(chats, **options), alone)


@pytest.mark.slow
def test_a_picture_is_encoded_once_and_its_pages_are_reused(monkeypatch):
    engine = engine_of("smolvlm")
    encoded = []
    cut = tower.Patches.of
    monkeypatch.setattr(tower.Patches, "of", lambda *x: encoded.extend(x[1]) or cut(*x))
    first = [user(picture(20, 20, 5), "a" * 30)]
    engine.chat(first, max_new_tokens=1)
    assert len(encoded) == 3 * 3 + 1
    [[again], [moved]] = engine.prepare([first, [user("b", picture(20, 20, 5))]], max_new_tokens=1)
    list(engine.completions([again, moved]))
    assert (len(encoded), again.cached_tokens, moved.cached_tokens) == (10, 64, 0)


@pytest.mark.slow
@pytest.mark.rotated
def test_drafts_keep_the_positions_that_pictures_shift(tmp_path):
    def with_a_head(tensors):
        last = {key: w for key, w in tensors.items() if "language_model.layers.1." in key}
        head = {"mtp.layers.0." + key.partition(".layers.1.")[2]: w for key, w in last.items()}
        norms = "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"
        head |= {f"mtp.{name}.weight": np.zeros(16, np.float32) for name in norms}
        return tensors | head | {"mtp.fc.weight": np.eye(16, 32, dtype=np.float32)}

    edit_tensors(folder := copy_checkpoint("qwen3.5", tmp_path, TOWERS), with_a_head)
    engine = small_engine(folder, cache_tokens=512, speculate="mtp")
    options = {"max_new_tokens": 30, "logprobs": 0}
    assert_same(*([each.chat(chat(), **options)] for each in (engine, engine_of("qwen3.5"))))
    assert counts(engine)[1]


@pytest.mark.slow
@pytest.mark.rotated
@two_devices
def test_on_two_devices():
    engine = small_engine(TOWERS / "gemma3", cache_tokens=512, tensor_parallel=2)
    assert_as_transformers(engine, "gemma3")


@pytest.mark.slow
@pytest.mark.rotated
@runs_attention
def test_on_the_kernels():
    question = [user("a" * 30, picture(9, 9), "b")]
    options = {"max_new_tokens": 0, "prompt_logprobs": True}
    expected = engine_of("gemma3").chat(question, **options).prompt_logprobs
    with pk.use_implementation(KERNEL):
        engine = small_engine(TOWERS / "gemma3", "float16", cache_tokens=256)
        np.testing.assert_allclose(
            engine.chat(question, **options).prompt_logprobs, expected, atol=0.05
        )


@pytest.mark.slow
@pytest.mark.rotated
def test_warm_up_leaves_the_programs_for_pictures_unless_it_is_asked():
    labels = []

    def progress(label):
        labels.append(label)
        return pk.use_implementation("xla")

    engine = small_engine(TOWERS / "smolvlm", cache_tokens=512, progress=progress)
    engine.warm_up()
    engine.warm_up(pictures=True)
    assert_as_transformers(engine, "smolvlm")
    assert len(labels) == 2


def pixels_of(source, name="gemma4"):
    parts = [{"type": "image", "image": source}]
    [view] = engine_of(name).encode_chat([{"role": "user", "content": parts}]).views
    return view.pixels()


def test_pictures_are_upright_and_on_white_in_every_form(tmp_path):
    image = picture(30, 20).quantize(16)
    image.save(tmp_path / "palette.GIF")
    (turned := Image.Exif())[0x0112] = 6
    sideways = data_url(image.convert("RGB").transpose(Image.Transpose.ROTATE_90), exif=turned)
    for source in sideways, tmp_path / "palette.GIF", data_url(image).rstrip("="), image:
        np.testing.assert_array_equal(pixels_of(source), pixels_of(image.convert("RGBA")))
    assert (pixels_of(Image.new("RGBA", (9, 9))) == 255).all()


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", ["gemma4", "gemma3", "qwen3.5", "smolvlm"])
def test_every_proportion_fits_the_familys_bounds_or_is_refused(name):
    engine = engine_of(name)
    rules = engine._loop.runner.packer._pictures._sizes.rules
    for size in (1, 1), (1, 199), (199, 1), (2, 141), (300, 301), (1, 4000):
        if name.startswith("qwen") and size == (1, 4000):
            with pytest.raises(ValueError, match=r"picture 1 .* more than 200 times"):
                engine.encode_chat([user(picture(*size))])
            continue
        views = engine.encode_chat([user(picture(*size))]).views
        assert all(rules.least <= view.size <= rules.most for view in views), size


def png_header(width, height):
    chunks = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT"
    whole = (struct.pack(">I", len(x) - 4) + x + struct.pack(">I", zlib.crc32(x)) for x in chunks)
    return data_url(b"\x89PNG\r\n\x1a\n" + b"".join(whole))


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([{"type": "image_url", "image_url": {"url": "http://127.0.0.1:9/a.png"}}], "is fetched"),
        ([{"type": "image", "path": __file__}], "no path in a request is opened"),
        ([{"type": "image", "image": 3}], "no picture"),
        ([{"type": "image"}], "needs the key 'image'"),
        ([{"type": "image", "image": data_url(b"GIF or not")}], "picture 1 is not an image"),
        ([{"type": "image", "image": "data:;base64,a"}], "not valid base64"),
        ([{"type": "image", "image": png_header(9, 9)}], "picture 1 cannot be read"),
        ([{"type": "image", "image": png_header(9000, 9000)}], "9000 × 9000 pixels, but the limit"),
        ([{"type": "image", "image": png_header(99_999, 99_999)}], "exceeds limit"),
        ([{"type": "image", "image": png_header(8000, 8000)}] * 9, "576,000,000 pixels"),
        ([{"type": "image", "image": ""}] * 65, "64 pictures, not 65"),
        ([{"type": "image", "image": picture(9, 9)}] * 9, "more than the context of 512"),
        ([{"type": "video", "video": ""}], "'video', which is not supported"),
        ([{"type": "input_audio"}], "'input_audio', which is not supported"),
    ],
)
def test_bad_pictures(parts, message):
    with pytest.raises(ValueError, match=message):
        engine_of("gemma4").chat([{"role": "user", "content": parts}])


def test_a_batch_may_share_an_unread_picture_and_its_first_fault_is_raised(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # It is stored on its side.
    picture(300, 200).save(path := tmp_path / "photo.png", exif=exif)
    engine = engine_of("gemma3")
    expected = engine.encode_chat([user(Image.open(path))]).views
    with Image.open(path) as shared:
        chats = [[user(shared)]] * 9 + [[user(each)] for each in (tmp_path / "a", tmp_path / "b")]
        prepared = engine.prepare(chats)
        assert [next(prepared)[0].views for _ in range(9)] == [expected] * 9
    with pytest.raises(ValueError, match="/a, cannot be read"):
        next(prepared)


def test_a_users_text_cannot_stand_for_a_picture():
    ids = engine_of("gemma3").tokenize([user("<start_of_image><image_soft_token>", picture(4, 4))])
    assert (ids.count(29), ids.count(30)) == (1, 36)


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda folder: (folder / "processor_config.json").unlink(), "preprocessor_config.json"),
        (
            lambda folder: edit_json(
                folder / "processor_config.json",
                lambda values: values["image_processor"].update(do_pan_and_scan=True),
            ),
            "do_pan_and_scan is not supported",
        ),
        (
            lambda folder: edit_tensors(
                folder, lambda tensors: {k: w for k, w in tensors.items() if "fc1.bias" not in k}
            ),
            "layers.0.up_proj.bias",
        ),
        (None, "loaded without pictures"),
    ],
)
def test_without_its_tower_a_model_takes_text_and_says_why_not_pictures(damage, reason, tmp_path):
    folder = copy_checkpoint("gemma3", tmp_path, TOWERS)
    if damage:
        damage(folder)
    engine = small_engine(folder, cache_tokens=64, pictures=bool(damage))
    assert engine.tokenize([user("a")]) == engine_of("gemma3").tokenize([user("a")])
    with pytest.raises(ValueError, match=reason) as error:
        engine.chat(chat())
    assert tmp_path.name not in str(error.value)


@pytest.mark.rotated
@pytest.mark.slow
def test_a_failure_of_the_tower_ends_only_the_chats_with_pictures(monkeypatch):
    engine = engine_of("smolvlm")
    monkeypatch.setattr(tower.Patches, "of", lambda config, *_: tower.Patches.empty(config, 3))
    [[seeing], [plain]] = engine.prepare([[user(picture(9, 9, 77))], [user("a")]], max_new_tokens=3)
    engine.submit([seeing, plain])
    engine.run_until(lambda: seeing.completion and plain.completion)
    assert seeing.error and len(plain.result().token_ids) == 3
    monkeypatch.undo()
    assert_as_transformers(engine, "smolvlm")


@pytest.mark.slow
@pytest.mark.rotated
def test_the_command_and_a_file_of_prompts(tmp_path, capsys):
    picture(12, 9).save(tmp_path / "a photo.png")
    flags = ["--model", str(TOWERS / "smolvlm"), "--max_new_tokens", "8", "--dtype", "float32"]
    flags += ["--implementation", "xla"]
    generate.main([*flags, "--image", str(tmp_path / "a photo.png"), "--prompt", "a bee"])
    expected = engine_of("smolvlm").chat([user(picture(12, 9), "a bee")], max_new_tokens=8)
    assert capsys.readouterr().out == expected.text + "\n"
    content = [{"type": "image", "path": "a photo.png"}, {"type": "text", "text": "a bee"}]
    line = {"messages": [{"role": "user", "content": content}]}
    (tmp_path / "prompts.jsonl").write_text(json.dumps(line))
    generate.main([*flags, "--input", str(tmp_path / "prompts.jsonl")])
    assert json.loads(capsys.readouterr().out)["token_ids"] == expected.token_ids


def test_a_stored_result_is_not_kept_for_another_picture_of_the_same_name(tmp_path):
    message = {"role": "user", "content": [{"type": "image", "path": "a.png"}]}
    (file := tmp_path / "a.jsonl").write_text(json.dumps({"messages": [message]}))
    requests = [results.expected(prompts.read(str(file)), {"n": 1})[1].request]
    for seed in 0, 1, 1:
        picture(9, 9, seed).save(tmp_path / "a.png")
        requests.append(results.expected(prompts.read(str(file)), {"n": 1})[1].request)
    assert len(set(requests)) == 3


@pytest.mark.hub
@pytest.mark.rotated
def test_real_smolvlm_reads_text_on_a_transparent_picture():
    image = Image.new("RGBA", (900, 200))
    font = ImageFont.load_default(70)
    ImageDraw.Draw(image).text((30, 60), "Invoice 4817: $263.50", "black", font)
    with Engine.load(first_served("HuggingFaceTB/SmolVLM-256M-Instruct"), "float32") as engine:
        assert "263.50" in engine.chat([user(image, "What is the amount?")], max_new_tokens=24).text
