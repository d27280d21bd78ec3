import functools
import gzip
import http.server
import shutil
import threading
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import models
import pallas_kernels as pk
from infer import classify
from tests.train.runs import losses, on_cpu, rows
from train import cnn
from train.vision import dataset
from train.vision.augment import Augment
from train.vision.dataset import Data, ImageSet
from train.vision.task import Model, classification_task

STORED = Path(__file__).parent.parent / "fixtures" / "vision" / "run-format-1"
TINY = {"model.width": 16, "batch_size": 16, "steps": 6, "dtype": "float32"}
TINY |= {"implementation": "xla", "optimizer.warmup_steps": 2}


def examples(count, size, channels):
    """Noise, whose label says which third of the rows is bright."""
    labels = np.arange(count, dtype=np.uint8) % 3
    bright = np.arange(size) * 3 // size == labels[:, None]
    noise = np.random.default_rng(count).integers(99, size=(count, size, size, channels))
    return (noise + 150 * bright[..., None, None]).astype(np.uint8), labels


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


def write_idx(folder, part="t10k", count=50, size=9):
    folder.mkdir(exist_ok=True)
    pixels, labels = examples(count, size, 1)
    (folder / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(pixels[..., 0])))
    (folder / f"{part}-labels.idx1-ubyte").write_bytes(idx(labels))
    return folder


def write_cifar(folder):
    folder.mkdir(parents=True)
    for name, count in ("data_batch_1", 6), ("data_batch_2", 9), ("test_batch", 3):
        pixels, labels = examples(count, 32, 3)
        planes = pixels.transpose(0, 3, 1, 2).reshape(count, -1)
        np.hstack([labels[:, None], planes]).tofile(folder / f"{name}.bin")
    (folder / "batches.meta.txt").write_bytes("\ufeffcat\r\ndog\r\nfrog\r\n\r\n".encode())
    return folder


def write_folders(folder, count=30, size=9):
    for index, (pixels, label) in enumerate(zip(*examples(count, size, 3), strict=True)):
        place = folder / ("top", "middle", "ünder")[label]
        place.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(place / f"{index:02}.PNG")
    (place / "Thumbs.db").write_text("")
    (place / "._00.PNG").write_text("")
    return folder


def opened(path, tmp_path, **options):
    return ImageSet.open(Data(str(path), **options), tmp_path / "scratch")


def run(folder, data, options=None):
    settings = {"out_dir": folder, "data.path": data} | TINY | (options or {})
    cnn.main([f"--{name}={value}" for name, value in settings.items()])
    return losses(folder)


def test_idx_files(tmp_path):
    one = opened(write_idx(tmp_path / "data"), tmp_path)
    pixels, labels = examples(50, 9, 1)
    np.testing.assert_array_equal(one.training.pixels, pixels[:40])
    np.testing.assert_array_equal(one.validation.labels, labels[40:])
    two = opened(write_idx(tmp_path / "data", "train", 7), tmp_path, size=12)
    assert two.describe() == "7 training and 50 validation images of 12×12×1 in 3 classes"


def test_cifar_batches_in_an_archive(tmp_path):
    write_cifar(tmp_path / "data" / "cifar-10-batches-bin")
    images = opened(shutil.make_archive(tmp_path / "c", "gztar", tmp_path / "data"), tmp_path)
    assert (images.classes, len(images.validation.labels)) == (["cat", "dog", "frog"], 3)
    np.testing.assert_array_equal(images.training.pixels[6:], examples(9, 32, 3)[0])
    assert not list((tmp_path / "scratch").iterdir())


def test_class_folders(tmp_path):
    write_folders(tmp_path / "data" / "Train")
    shares = opened(tmp_path / "data", tmp_path)
    assert shares.classes == ["middle", "top", "ünder"]
    assert np.bincount(shares.validation.labels).tolist() == [2, 2, 2]
    write_folders(tmp_path / "data" / "val", count=3, size=20)
    parts = opened(shutil.make_archive(tmp_path / "z", "zip", tmp_path / "data"), tmp_path)
    assert parts.validation.pixels.shape == (3, 9, 9, 3)
    np.testing.assert_array_equal(parts.training.pixels[10:20], examples(30, 9, 3)[0][::3])


@pytest.mark.parametrize(
    ("write", "name", "content", "message"),
    [
        (write_idx, "t10k-images-idx3-ubyte.gz", b"\x1f\x8b\x08", "truncated or damaged"),
        (write_idx, "t10k-labels.idx1-ubyte", b"<html>", "is not an IDX file"),
        (write_idx, "t10k-labels.idx1-ubyte", idx(np.uint8([1, 2]))[:-1], "but its shape is"),
        (write_idx, "t10k-labels.idx1-ubyte", idx(np.uint8([1, 2])), "50 images for 2 labels"),
        (write_idx, "train-labels-idx1-ubyte", b"", "needs both its images and its labels"),
        (write_cifar, "test_batch.bin", b"123", "is not whole records"),
        (write_cifar, "batches.meta.txt", b"cat", "names 1 classes"),
        (write_folders, "top/00.PNG", b"", r"00\.PNG is not an image"),
        (lambda folder: folder.mkdir(), "data_batch_1", b"pickled", "never loaded"),
    ],
)
def test_bad_data(write, name, content, message, tmp_path):
    write(tmp_path / "data")
    (tmp_path / "data" / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        opened(tmp_path / "data", tmp_path)


def test_a_standard_set_is_downloaded_once(tmp_path, monkeypatch):
    served = write_idx(tmp_path / "served")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        urls = [f"http://127.0.0.1:{server.server_port}/{file.name}" for file in served.iterdir()]
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(dataset, "_DOWNLOADS", {"mnist": urls, "cifar10": [urls[0] + "x"]})
        first = opened("", tmp_path)
        with pytest.raises(OSError, match=r"cannot download .*404.*--data\.path"):
            opened("", tmp_path, download="cifar10")
        server.shutdown()
    assert opened("", tmp_path).fingerprint() == first.fingerprint()


def test_batches(tmp_path):
    images = opened(write_idx(tmp_path / "data"), tmp_path)
    seen = np.concatenate([images.training_batch(16, 0, step)[0] for step in range(5)])
    assert [len(np.unique(epoch, axis=0)) for epoch in np.split(seen, 2)] == [40, 40]
    assert (seen[:40] != seen[40:]).any()
    labels = np.concatenate([images.validation_batch(4, index)[1] for index in range(3)])
    assert sorted(labels) == [-100, -100, *sorted(images.validation.labels)]


@pytest.mark.slow
def test_the_flops_of_a_resnet(tmp_path):
    images = opened(write_folders(tmp_path / "data", count=15), tmp_path, size=224)
    task = classification_task(cnn.Command(batch_size=1), Model("resnet18"), images, Augment())
    assert task.flops_per_step == pytest.approx(3 * 2 * 1.814e9, 1e-3)  # As timm counts them.


def test_augmentation():
    image = np.arange(1, 13, dtype=np.float32).reshape(3, 4)
    batch = jax.numpy.tile(image[None, ..., None], (300, 1, 1, 1))
    found = {each.tobytes() for each in np.array(Augment(1, True)(batch, jax.random.key(0)))}
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(image, 1), (3, 4)).reshape(9, 3, 4)
    assert found == {each.tobytes() for each in (*windows, *windows[..., ::-1])}


@pytest.mark.slow
def test_it_learns_and_classify_opens_the_result(tmp_path, capsys):
    data = write_folders(tmp_path / "data")
    run(tmp_path / "run", data, {"steps": 30, "augment.flip": True, "accumulation": 2})
    last = rows(tmp_path / "run")[-1]
    assert (last["accuracy"], last["validation_accuracy"]) == pytest.approx((1, 1))
    assert last["images_per_second"] > 0
    assert (tmp_path / "run" / "loss.png").exists()
    assert capsys.readouterr().out == "Validation accuracy 100.00% at step 30\n"
    photo = tmp_path / "photo.jpg"
    Image.open(data / "ünder" / "02.PNG").resize((90, 90)).save(photo)
    classify.main(["--model", str(tmp_path / "run" / "model"), "--top=1", str(photo)])
    assert capsys.readouterr().out.split()[-1] == "ünder"


@pytest.mark.rotated
@pytest.mark.slow
@on_cpu
@pytest.mark.parametrize("family", ["alexnet", "resnet18"])
def test_resuming_repeats_the_losses_and_the_saved_model_its_validation(family, tmp_path):
    data = write_idx(tmp_path / "data", count=20, size=8)
    options = {"model.family": family, "model.dropout": 0.2, "augment.shift": 1, "batch_size": 8}
    options |= {"optimizer.decay_steps": 3, "optimizer.name": "sgd"}
    straight = run(tmp_path / "a", data, options | {"steps": 3})
    run(tmp_path / "b", data, options | {"steps": 1})
    cnn.main(["--out_dir", str(tmp_path / "b"), "--resume", "--steps", "3"])
    assert losses(tmp_path / "b") == straight

    images = opened(data, tmp_path)
    logits = jax.jit(models.load(tmp_path / "b" / "model"))(
        images.preprocessing().normalized(images.validation.pixels)
    )
    loss = pk.cross_entropy(logits, images.validation.labels)
    assert rows(tmp_path / "b")[-1]["validation_loss"] == pytest.approx(float(loss), 1e-4)
    tensors = load_file(tmp_path / "b" / "model" / "model.safetensors")
    means = [values for name, values in tensors.items() if name.endswith("running_mean")]
    assert len(means) == (20 if family == "resnet18" else 0)
    assert all(values.any() for values in means)


@on_cpu
def test_a_stored_run_resumes_and_its_model_opens(tmp_path, capsys):
    folder, data = shutil.copytree(STORED, tmp_path / "run"), write_idx(tmp_path / "data")
    Image.fromarray(examples(3, 9, 1)[0][2, ..., 0]).save(tmp_path / "two.png")
    classify.main(["--model", str(STORED / "model"), "--top=1", str(tmp_path / "two.png")])
    assert capsys.readouterr().out.split()[-1] == "2"
    cnn.main([f"--out_dir={folder}", "--resume", f"--data.path={data}", "--steps=21"])
    assert losses(folder)[20] < losses(folder)[0] / 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model.family": "vgg"}, "model.family must be one of mlp, alexnet, resnet18"),
        ({"model.family": "alexnet", "data.size": 4}, "images of 4 pixels are too small"),
        ({"data.validation": 0}, "leaves no images for validation"),
        ({"data.size": 5000}, "data.size must be at least 1 and below 4097"),
        ({"data.path": __file__}, "no whole tar or zip file"),
        ({"remat": True}, "remat is for language models"),
    ],
)
def test_bad_settings(options, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        run(tmp_path / "run", write_idx(tmp_path / "data"), options)


@pytest.mark.rotated
@pytest.mark.slow
@pytest.mark.parametrize("head_only", [False, True])
def test_fine_tuning(head_only, tmp_path, capsys):
    base = shutil.copytree(STORED.parent / "basic", tmp_path / "base")
    (base / "preprocessor_config.json").write_text(
        '{"image_processor_type": "ConvNextImageProcessor", "size": 64}'
    )
    data = write_folders(tmp_path / "data", 90, 24)
    settings = {"config": "finetune", "model.pretrained": base, "model.head_only": head_only}
    settings |= {"data.size": 32, "steps": 60, "optimizer.learning_rate": 0.02}
    run(tmp_path / "run", data, settings | {"optimizer.name": "adamw" if head_only else "muon"})
    history = rows(tmp_path / "run")
    assert history[0]["loss"] == pytest.approx(np.log(3), 1e-5)
    assert history[-1]["validation_accuracy"] > 0.8
    before, after = (load_file(x / "model.safetensors") for x in (base, tmp_path / "run" / "model"))
    changed = {name for name in after if not np.array_equal(after[name], before[name])}
    assert changed == {name for name in after if "classifier" in name or not head_only}
    capsys.readouterr()
    files = sorted(data.glob("*/[0-9]*.PNG"))
    classify.main([f"--model={tmp_path / 'run' / 'model'}", "--top=1", *map(str, files)])
    labels = [line.split()[-1] for line in capsys.readouterr().out.splitlines()[1::2]]
    assert np.mean(np.array(labels) == [file.parent.name for file in files]) > 0.7


@pytest.mark.parametrize(
    ("options", "message"),
    [({"model.head_only": True}, "needs model.pretrained"), ({"epochs": 2}, "one of --steps and")],
)
def test_bad_fine_tuning(options, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        run(tmp_path / "run", tmp_path, options)


def test_files_that_are_not_read_are_named(tmp_path, capsys):
    for part in "train", "val", "test":
        write_folders(tmp_path / "data" / part, 3)
    opened(tmp_path / "data", tmp_path)
    assert "Not read: test, train/ünder/Thumbs.db, val/ünder/Thumbs.db" in capsys.readouterr().err
