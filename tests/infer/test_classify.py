import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

from infer import classify
from models.files.json_config import Settings
from models.vision.preprocessing import Preprocessing, read_image

FIXTURES = Path(__file__).parent.parent / "fixtures" / "vision"
PROCESSOR = {"size": 16, "crop_pct": 0.8, "image_mean": [0.5] * 3, "image_std": [0.25] * 3}
PIXELS = np.random.default_rng(0).integers(256, size=(30, 40, 3), dtype=np.uint8)


@pytest.fixture
def flags(tmp_path):
    folder = shutil.copytree(FIXTURES / "bottleneck", tmp_path / "model")
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    return ["--model", str(folder), "--dtype", "float32", "--implementation=xla"]


def saved(folder, name, image, **options):
    image.save(folder / name, **options)
    return folder / name


def test_every_kind_of_photo_gives_the_same_pixels(tmp_path):
    image, turned = Image.fromarray(PIXELS), Image.Exif()
    turned[0x0112] = 6  # To be shown turned clockwise.
    same = [
        saved(tmp_path, "alpha.png", image.convert("RGBA")),
        saved(tmp_path, "print.TIFF", image.convert("CMYK")),
        saved(tmp_path, "phone.png", image.transpose(Image.Transpose.ROTATE_90), exif=turned),
    ]
    for file in same:
        np.testing.assert_array_equal(read_image(file), PIXELS)
    grey = PIXELS[..., 0]
    for values in grey, grey.astype(np.uint16) * 257:
        file = saved(tmp_path, "grey.png", Image.fromarray(values))
        np.testing.assert_array_equal(read_image(file), np.dstack([grey] * 3))
    assert np.all(
        np.array(read_image(saved(tmp_path, "clear.png", Image.new("LA", (2, 2))))) == 255
    )


def test_deep_grey_is_read_right_or_refused(tmp_path):
    grey = PIXELS[..., 0]
    for name, values in ("a.tif", np.int32(grey)), ("a.pgm", np.uint16(grey) * 257):
        file = saved(tmp_path, name, Image.fromarray(values))
        np.testing.assert_array_equal(read_image(file), np.dstack([grey] * 3))
    for values in np.int32(grey) << 16, np.float32(grey) / 255:
        with pytest.raises(ValueError, match=r"b\.tif cannot be read: .* what white is"):
            read_image(saved(tmp_path, "b.tif", Image.fromarray(values)))


def test_the_pixels_of_transformers_processors():
    stored = load_file(FIXTURES / "processors.safetensors")
    image = Image.fromarray(stored.pop("image"))
    for settings, expected in stored.items():
        preprocessing = Preprocessing.parse(Settings(json.loads(settings), ""), 3)
        ours = preprocessing.normalized(preprocessing.pixels(image))
        np.testing.assert_allclose(ours, expected, atol=0.02, err_msg=settings)  # One grey level.


def test_resizing_and_cropping():
    preprocessing, image = Preprocessing.parse(Settings(PROCESSOR, ""), 3), Image.fromarray(PIXELS)
    whole = np.array(image.resize((26, 20), Image.Resampling.BICUBIC), int)
    assert np.abs(preprocessing.pixels(image) - whole[2:18, 5:21]).max() <= 1
    assert preprocessing.pixels(Image.new("RGB", (1, 60_000))).shape == (16, 16, 3)
    written = json.loads(json.dumps(preprocessing.config()))
    assert Preprocessing.parse(Settings(written, ""), 3) == preprocessing


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"size": 10**6}, "size must be at most 4096"),
        ({"image_std": [0, 1, 1]}, "image_std must be 3 usable"),
        ({"resample": 9}, "resample '9' is not supported"),
    ],
)
def test_bad_preprocessing(change, message):
    with pytest.raises(ValueError, match=message):
        Preprocessing.parse(Settings(PROCESSOR | change, ""), 3)


def test_a_file_that_is_no_image_is_named_and_the_rest_run(flags, tmp_path, capsys):
    first = saved(tmp_path, "first.jpg", Image.fromarray(PIXELS))
    last = saved(tmp_path, "last.png", Image.new("L", (9, 70), 200))
    (tmp_path / "notes.jpg").write_text("no image")
    (tmp_path / "cut.jpg").write_bytes(first.read_bytes()[:900])
    bad = [str(tmp_path / name) for name in ("notes.jpg", "cut.jpg", "absent.jpg")]
    with pytest.raises(SystemExit) as stopped:
        classify.main([str(first), *flags, *bad, "--top", "2", "--batch_size=1", str(last)])
    out, err = capsys.readouterr()
    lines = out.splitlines()
    assert (stopped.value.code, lines[0], lines[3], len(lines)) == (1, str(first), str(last), 6)
    assert all(f"error: {name} " in err for name in bad)

    classify.main([*flags, "--", str(last), str(first)])
    lines = capsys.readouterr().out.splitlines()
    assert lines[1:3] == out.splitlines()[4:]
    assert sum(float(line.split("%")[0]) for line in lines[1:6]) == pytest.approx(100, abs=0.3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give one or more image files"),
        (["a.png", "--top", "0"], "top must be at least 1"),
        (["a.png", "--model", str(FIXTURES / "basic")], "preprocessor_config.json"),
        (["a.png", "--model", str(FIXTURES.parent / "checkpoints" / "gpt2")], "'gpt2' is not"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(SystemExit, match=message):
        classify.main(arguments)
