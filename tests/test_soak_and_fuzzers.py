"""The soak's checks can fail, and the fuzzers' targets still fit the code that they drive."""

import importlib
import random
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
OPENAI_ERROR = {"message": "No.", "type": "server_error", "param": None, "code": None}


@pytest.fixture
def load(monkeypatch):
    for folder in ("benchmarks", "tools"):
        monkeypatch.syspath_prepend(ROOT / folder)
    return importlib.import_module


def chunk(text, finish=None, id="a"):
    return {"id": id, "choices": [{"index": 0, "text": text, "finish_reason": finish}], "usage": {}}


def test_a_stream_must_be_one_reply_that_ends_once(load):
    checker = load("soak_checker")
    assert checker.choices_of([chunk("a"), chunk("b", "stop")])[0] == ["ab"]
    for chunks in (
        [chunk("a")],
        [chunk("a", "stop"), chunk("b")],
        [chunk("a"), chunk("b", "stop", id="another")],
        [chunk("a"), {"error": {"message": "No."}}],
    ):
        with pytest.raises(checker.Wrong):
            checker.choices_of(chunks)


def test_an_error_must_have_its_apis_shape_and_blame_the_right_side(load):
    checker = load("soak_checker")
    assert checker.error_in({"error": OPENAI_ERROR}, 503).status == 503
    for status, anthropic in ((400, False), (503, True)):
        with pytest.raises(checker.Wrong):
            checker.error_in({"error": OPENAI_ERROR}, status, anthropic=anthropic)


def test_a_kill_explains_only_the_errors_that_it_can_cause(load):
    checker = load("soak_checker")
    down, died = checker.Failed(503, "engine"), checker.Failed(500, "prepared")
    engine, pool = checker.Outage("engine", ended=10), checker.Outage("pool", ended=10)
    assert not engine.explains(down, "llama", asked_at=11)
    assert not engine.explains(down, None, asked_at=9)
    assert not engine.explains(checker.Failed(500, "engine"), "llama", asked_at=9)
    assert engine.explains(down, "llama", asked_at=9)
    assert not engine.explains(down, "whisper", asked_at=9)
    assert [pool.explains(x, "llama", asked_at=9) for x in (down, died, died)] == [0, 1, 0]


@pytest.mark.parametrize(
    "name", ["server MiB", "server descriptors", "store rows", "store KiB", "kv_cache_usage_perc"]
)
def test_what_keeps_growing_is_a_leak(load, name):
    resources = load("soak_resources")
    flat = dict.fromkeys(resources.MUST_BE_ZERO, 0) | {"store KiB": resources.STORE_KIB}
    flat |= {"server MiB": 200, "server descriptors": 40, "store rows": 900}
    assert not resources.growth([flat] * 10)
    assert resources.growth([flat | {name: flat[name] + 100 * turn} for turn in range(10)])


@pytest.mark.slow
def test_a_sabotaged_server_fails_the_soak():
    command = [sys.executable, ROOT / "benchmarks/soak.py", "2000", "--sabotage", "--no-faults"]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == 1
    for sign in ("Wrong(", "Failed(", "server descriptors rose", "server MiB rose"):
        assert sign in ran.stdout, ran.stdout + ran.stderr


@pytest.mark.parametrize(
    ("target", "rounds", "usual"),
    [
        ("formats", 50, "calls"),
        ("templates", 50, "same"),
        ("patterns", 6, "agrees"),
        ("schemas", 10, "agrees"),
        ("gbnf", 10, "agrees"),
    ],
)
def test_each_fuzz_target_passes_on_a_few_inputs(load, target, rounds, usual):
    check, choices = load(f"fuzz.{target}").check, load("fuzz.choices").Choices
    assert usual in {check(choices(random.Random(seed).randbytes(60))) for seed in range(rounds)}
