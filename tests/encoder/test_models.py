"""Encoders against sentence-transformers' results, and folders that cannot be used."""

import functools
import json
import re

import numpy as np
import pytest
import safetensors.numpy

import models
import pallas_kernels as pk
from infer import Encoder, Engine
from infer.encoder import packing
from tests.checkpoints import copy_checkpoint, edit_json
from tests.encoder.texts import FOLDER, PAIRS, REAL, REAL_RERANKER, TEXTS
from tests.support import KERNEL, precise_xla, runs_attention

EXPECTED = safetensors.numpy.load_file(FOLDER / "expected.safetensors")
EMBEDDERS = "mpnet", "roberta", "qwen3", "bert-old", "bert-plain", "xlm-roberta", "qwen3-chat"
pytestmark = pytest.mark.filterwarnings("ignore:inputs longer than")
assert_close = functools.partial(np.testing.assert_allclose, rtol=0, atol=1e-4, strict=True)


@pytest.fixture(autouse=True)
def through_xla():
    with precise_xla():
        yield


def scores(encoder):
    documents = {query: [text for own, text in PAIRS if own == query] for query, _ in PAIRS}
    return np.concatenate([encoder.rerank(*each) for each in documents.items()])


def cosines(a, b):
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


@pytest.mark.sample(2)
@pytest.mark.parametrize("name", EMBEDDERS)
def test_vectors_are_those_of_sentence_transformers(name, one_shape):
    encoder = Encoder.load(FOLDER / name, "float32")
    assert_close(encoder.embed(TEXTS), EXPECTED[name])
    assert_close(encoder.embed(TEXTS, prompt_name="query"), EXPECTED[f"{name}, query"])


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", ["bert-reranker", "xlm-roberta-reranker"])
def test_scores_are_those_of_cross_encoder(name, one_shape):
    assert_close(scores(Encoder.load(FOLDER / name, "float32")), EXPECTED[name])


@pytest.mark.hub
@pytest.mark.parametrize(
    "name", [REAL[0], *(pytest.param(x, marks=pytest.mark.rotated) for x in REAL[1:])]
)
def test_real_vectors_in_float32_and_bfloat16(name):
    assert_close(Encoder.load(name, "float32").embed(TEXTS), EXPECTED[name])
    assert cosines(Encoder.load(name, "bfloat16").embed(TEXTS), EXPECTED[name]).min() > 0.999


@pytest.mark.hub
@pytest.mark.rotated
def test_real_scores():
    assert_close(scores(Encoder.load(REAL_RERANKER, "float32")), EXPECTED[REAL_RERANKER])


@pytest.mark.slow
@pytest.mark.rotated
@runs_attention
@pytest.mark.parametrize("name", ["bert-old", "mpnet", "qwen3"])
def test_on_the_kernels(name):
    encoder = Encoder.load(FOLDER / name, "bfloat16")
    with pk.use_implementation(KERNEL):
        vectors = encoder.embed([TEXTS[0], TEXTS[3]])
    assert cosines(vectors, EXPECTED[name][[0, 3]]).min() > 0.999


@pytest.mark.slow
def test_a_gpus_shapes_give_the_same_vectors(monkeypatch):
    shapes = packing.shapes_for(48, "gpu")
    monkeypatch.setattr(packing, "shapes_for", lambda *_: shapes)
    vectors = Encoder.load(FOLDER / "roberta", "float32").embed(TEXTS * 8)
    assert_close(vectors, np.tile(EXPECTED["roberta"], (8, 1)))


@pytest.mark.slow
def test_a_text_of_no_tokens_gives_zeros(tmp_path, one_shape):
    folder = copy_checkpoint("qwen3", tmp_path, FOLDER)
    edit_json(folder / "tokenizer.json", lambda values: values.update(post_processor=None))
    empty, other = Encoder.load(folder, "float32").embed(["", "a"])
    assert not empty.any()
    assert np.linalg.norm(other) == pytest.approx(1, abs=1e-5)


def test_files_with_a_bom_and_another_letter_case(tmp_path):
    folder = copy_checkpoint("xlm-roberta", tmp_path, FOLDER)
    edit_json(folder / "config.json", lambda values: values.update(model_type="XLM-RoBERTa"))
    for path in folder.rglob("*.json"):
        path.write_text(path.read_text().replace("\n", "\r\n"), "utf-8-sig")
    ours, clean = (Encoder.load(each) for each in (folder, FOLDER / "xlm-roberta"))
    assert ours.inputs.texts(TEXTS, "") == clean.inputs.texts(TEXTS, "")
    assert ours.prompts == clean.prompts == {"query": "find ", "document": "text "}


def stage(index, **changes):
    return lambda listed: listed[index].update(changes)


def setting(**changes):
    return lambda values: values.update(changes)


@pytest.mark.parametrize(
    ("file", "edit", "message"),
    [
        (
            "modules.json",
            stage(2, type="sentence_transformers.models.LSTM"),
            "LSTM is not supported",
        ),
        ("modules.json", stage(2, type="mine.Dense"), "the stage mine.Dense is not supported"),
        ("modules.json", stage(2, path="../2_Dense"), "must be the name of a folder"),
        ("modules.json", lambda listed: listed.pop(0), "the first stage must be a Transformer"),
        ("modules.json", lambda listed: listed.pop(1), "a Pooling stage must follow"),
        ("modules.json", lambda listed: listed.append(3), "a JSON list of objects"),
        ("1_Pooling/config.json", setting(pooling_mode="sum"), "pooling_mode 'sum' is not"),
        ("2_Dense/config.json", setting(activation_function="os.system"), "os.system is not"),
        ("2_Dense/config.json", setting(in_features=32), "in_features 32 is not supported"),
        ("2_Dense/config.json", setting(out_features=9), "has shape"),
        ("0_Transformer/config.json", setting(model_type="t5"), "model_type 't5' is not"),
        ("0_Transformer/config.json", setting(position_embedding_type="alibi"), "'alibi' is not"),
        ("0_Transformer/config.json", setting(num_hidden_layers=3), "the weights lack layers.2"),
        ("0_Transformer/sentence_bert_config.json", setting(query_length=8), "query_length is not"),
        ("config_sentence_transformers.json", setting(default_prompt_name="q"), "'q' is not among"),
    ],
)
@pytest.mark.sample(3)
def test_what_is_unknown_is_refused_by_name(file, edit, message, tmp_path):
    folder = copy_checkpoint("bert-old", tmp_path, FOLDER)
    edit_json(folder / file, edit)
    with pytest.raises(ValueError, match=re.escape(message)):
        Encoder.load(folder)


def test_a_pickled_stage_is_not_read(tmp_path):
    folder = copy_checkpoint("bert-old", tmp_path, FOLDER)
    (folder / "2_Dense/model.safetensors").rename(folder / "2_Dense/pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="never loaded"):
        Encoder.load(folder)


@pytest.mark.slow
def test_a_rerankers_older_activation_is_read(tmp_path, one_shape):
    folder = copy_checkpoint("bert-reranker", tmp_path, FOLDER)
    config = json.loads((folder / "config.json").read_text())
    config["sentence_transformers"] = {"activation_fn": "torch.nn.modules.linear.Identity"}
    (folder / "config.json").write_text(json.dumps(config))
    logits = scores(Encoder.load(folder, "float32"))
    assert_close(1 / (1 + np.exp(-logits)), EXPECTED["bert-reranker"])


@pytest.mark.parametrize("load", [models.load, Engine.load])
def test_what_generates_names_the_encoders_own_way(load):
    with pytest.raises(ValueError, match=r"is an encoder, so it is for infer\.embed"):
        load(FOLDER / "mpnet")
