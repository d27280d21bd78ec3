import contextlib
import dataclasses
import json

import jax
import pytest

import pallas_kernels as pk
from pallas_kernels import timing
from pallas_kernels.matmul import tuned
from pallas_kernels.matmul.gemv import kernel as gemv
from pallas_kernels.presets import MODELS
from pallas_kernels.target import as_gpu, current_target
from pallas_kernels.tune import sweep
from pallas_kernels.tune.__main__ import main
from pallas_kernels.tune.workloads import Workload
from tests.support import (
    KERNEL,
    ON_GPU,
    TARGET,
    assert_parity,
    hopper_only,
    normals,
    unpacks_in_registers,
)

KEY = "gemv 1x1024x32 bt"
SHIPPED = [  # What the H100's table was made for.
    Workload(shapes=[(1, 4096, 14336)], presets=["llama-3.2-1b"], tokens=[1]),
    Workload(presets=["llama-3.1-8b"], tokens=[1, 32]),
    Workload(presets=["llama-3.1-8b"], tokens=[1], quantize="int4"),
    Workload(presets=["llama-3.1-8b"], tokens=[1], quantize="int8"),
    Workload(presets=["gpt2"], tokens=[32768], gradients=True),
    Workload(presets=["llama-3.2-1b"], tokens=[16384], gradients=True),
]


@pytest.fixture(autouse=True)
def path(tmp_path, monkeypatch):
    monkeypatch.setenv(tuned.VARIABLE, str(tmp_path))
    yield tuned.users_path(TARGET)
    jax.clear_caches()


def requests(**workload):
    with pk.use_implementation(KERNEL):
        return Workload(**workload).requests()


def one_row():
    return requests(shapes=[(1, 1024, 32)], transpose_b=True)[KEY]


def chosen(request):
    return tuned.tiles_for("gemv", lambda *_: request.candidates, TARGET, *request.operands)


def timed_in_order(monkeypatch, time_of):
    """A CPU has no kernel times. Here they depend on a program's tiles alone."""
    compile_one, tiles_of = sweep._compiled, {}

    def noted(request, target, tiles):
        tiles_of[program := compile_one(request, target, tiles)] = tiles
        return program

    def fake(programs, *_, **effort):
        return [time_of(tiles_of.get(program, "xla")) for program in programs]

    monkeypatch.setattr(sweep, "_compiled", noted)
    monkeypatch.setattr(timing, "kernel_microseconds", fake)


@pytest.mark.rotated
@pytest.mark.slow
@unpacks_in_registers
@pytest.mark.parametrize("quantize", [None, "int4"])
@pytest.mark.parametrize("shape", [(1, 1056, 40), (9, 520, 136), (130, 1024, 72)], ids=str)
def test_every_candidate_is_right(shape, quantize, monkeypatch):
    timed_in_order(monkeypatch, lambda tiles: 1.0)
    [request] = requests(shapes=[shape], quantize=quantize, transpose_b=True).values()
    outcome = sweep.sweep(request, TARGET, contextlib.nullcontext())
    assert len(request.candidates) > 1
    assert (outcome.tiles, outcome.wrong) == (request.candidates[0], [])


def test_the_fastest_right_candidate_wins(monkeypatch):
    request = one_row()
    _, second, third, *_ = request.candidates
    timed_in_order(monkeypatch, lambda tiles: {second: 1.0, third: 2.0}.get(tiles, 3.0))

    def faulty(*operands, target, tiles):
        [result] = gemv.solve(*operands, target=target, tiles=tiles)
        return (result.at[0, 0, 5].set(9) if tiles == second else result,)

    monkeypatch.setitem(sweep._SOLVERS, "gemv", faulty)
    assert sweep.sweep(request, TARGET, contextlib.nullcontext()) == sweep.Outcome(
        third, 2.0, 3.0, [second], 150
    )


@pytest.mark.parametrize(("time", "percent"), [(0.8, 80), (0.99, 100)])
def test_xla_is_a_candidate_and_auto_says_when_it_has_won(time, percent, monkeypatch):
    timed_in_order(monkeypatch, lambda tiles: time if tiles == "xla" else 1.0)
    request = one_row()
    request = dataclasses.replace(request, candidates=request.candidates[:1])
    assert sweep.sweep(request, TARGET, contextlib.nullcontext()).xla_percent == percent
    with as_gpu(8.9):
        tuned.store(tuned.users_path(current_target()), tuned.xla_key(KEY), tuned.XlaTime(percent))
        auto, forced = (choice_for(1, 1024, 32, each) for each in ("auto", "pallas"))
    assert forced.implementation == "pallas"
    assert auto == forced if percent == 100 else "XLA takes 80%" in auto.reason


def test_on_a_b200_auto_leaves_large_dense_matmuls_to_xla():
    with as_gpu(10.0):
        large, few_rows = (choice_for(rows, 4096, 4096) for rows in (2048, 32))
        assert choice_for(2048, 4096, 4096, "pallas").implementation == "pallas"
    assert (large.implementation, few_rows.implementation) == ("xla", "pallas")
    assert "own tensor instructions" in large.reason
    with as_gpu(12.0):
        assert choice_for(2048, 4096, 4096).implementation == "pallas"


def choice_for(m, k, n, implementation="auto"):
    operands = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((m, k), (n, k)))
    with pk.explain() as choices, pk.use_implementation(implementation):
        jax.eval_shape(lambda x, w: pk.matmul(x, w, transpose_b=True), *operands)
    return choices[0]


def test_a_stored_entry_is_used_and_kept(path):
    request = one_row()
    assert chosen(request) == request.candidates[0]
    tuned.store(path, KEY, request.candidates[-1])
    tuned.store(path, "another", request.candidates[0])
    assert chosen(request) == request.candidates[-1]
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    tuned.read.cache_clear()
    assert chosen(request) == request.candidates[-1]


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    "text",
    [
        "",
        '{"version": 1, "tiles": {"gemv',
        "[]",
        '{"version": 2, "tiles": {}}',
        json.dumps({"version": 1, "tiles": {KEY: {"pairs": 3}}}),
        json.dumps({"version": 1, "tiles": {KEY: "fast"}}),
    ],
)
def test_a_damaged_table_is_ignored_with_a_warning(text, path):
    path.write_text(text)
    jax.clear_caches()
    with pytest.warns(UserWarning, match=f"ignoring .*{path.name}"):
        assert_parity(
            lambda x, w: pk.matmul(x, w, transpose_b=True), *normals((1, 1024), (32, 1024))
        )


def test_storing_sets_a_damaged_table_aside(path):
    tiles = one_row().candidates[0]
    path.write_text("{oops")
    with pytest.warns(UserWarning, match="ignoring"):
        tuned.store(path, KEY, tiles)
    assert path.with_suffix(".damaged").read_text() == "{oops"
    assert tuned.read(path) == {KEY: tuned.as_entry(tiles)}


def test_every_shipped_entry_is_a_candidate():
    entries = tuned.read(tuned.SHIPPED / "nvidia-h100-80gb-hbm3.json")
    with as_gpu(9.0):
        asked = {key: request for each in SHIPPED for key, request in each.requests().items()}
    assert entries
    for key, entry in entries.items():
        assert entry in map(tuned.as_entry, asked[key].candidates), key


@pytest.mark.parametrize(
    ("shape", "bits", "entry"),
    [
        ((2048, 14336, 2560), None, {"n": 256, "stages": 3, "cluster": 1, "tail": 4}),
        (
            (200, 2048, 2048),
            4,
            {"m": 128, "n": 128, "stages": 2, "x_stages": 8, "x_panels": 1, "splits": 3},
        ),
    ],
)
def test_entries_of_the_first_release_for_a_residual_still_select_their_tiles(shape, bits, entry):
    m, k, n = shape
    x, w, residual = (jax.ShapeDtypeStruct(s, "bfloat16") for s in ((m, k), (k, n), (m, n)))

    def product(x, w, residual):
        if bits:
            return pk.quant_matmul(x, pk.quantize(w, bits), residual=residual)
        return pk.matmul(x, w, residual=residual)

    with as_gpu(9.0), tuned.recording() as asked:
        jax.eval_shape(product, x, w, residual)
    assert any(tuned._is_entry(tiles, entry) for r in asked.values() for tiles in r.candidates)


@pytest.mark.sample(1)
@pytest.mark.parametrize("preset", MODELS)
def test_presets_cover_both_passes(preset):
    forward = requests(presets=[preset], tokens=[512])
    assert len(forward) == 4
    both = requests(presets=[preset], tokens=[512], gradients=True)
    assert sum(" at" in key for key in both) >= 4  # The weights' gradients.


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give shapes such as"),
        (["8x8"], "not three sizes"),
        (["8x0x8"], "'0' is not a whole number"),
        (["99999x99999x8"], "has a matrix of over"),
        (["--preset", "llama"], "invalid choice"),
        (["--preset", "GPT2", "--tokens", "9999999"], "tokens make a matrix of over"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(SystemExit, match=message):
        main(arguments)


def test_the_command(path, capsys, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_ALLOCATOR", "default")  # So that it is restored.
    if not ON_GPU:
        with pytest.raises(SystemExit, match="tuning needs an NVIDIA GPU"):
            main(["1x1024x32"])
        return
    main(["1X1024X32", "--transpose_b", "--jobs", "1"])
    assert f"| {KEY} |" in capsys.readouterr().out
    assert list(tuned.read(path)) == [KEY, tuned.xla_key(KEY)]


@hopper_only
@unpacks_in_registers
def test_an_entry_that_is_older_than_a_field_still_selects_its_tiles(path):
    [(key, request)] = requests(shapes=[(9, 520, 136)], quantize="int4").items()
    entry = tuned.as_entry(wanted := request.candidates[2])
    del entry["alone"]
    path.write_text(json.dumps({"version": 1, "tiles": {key: entry}}))
    tuned.read.cache_clear()
    tiles = tuned.tiles_for(
        request.kernel, lambda *_: request.candidates, TARGET, *request.operands
    )
    assert tiles == wanted != request.candidates[0]
