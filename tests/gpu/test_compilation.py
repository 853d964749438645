"""The kernels compile for Ampere and Hopper, from the very arguments that a model launches with."""

import json
from importlib import import_module

import pytest
import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from support.gpus import SimulatedGpu, packed_weights
from support.paths import ROOT
from tokenlane.engine.backends.cuda import fusion
from tokenlane.engine.backends.cuda.kernels import grouped, linear, recurrent, sampling
from tokenlane.engine.backends.cuda.staging import Stager
from tokenlane.engine.backends.operands import SILU, AttentionSpec, Weights
from tokenlane.engine.backends.torch_backend import TorchBackend
from tokenlane.engine.scheduling.batch import Chunk
from tokenlane.engine.scheduling.blocks import blocks_for

KERNELS = {"_rms_norm", "_gated", "_rotate_and_store", "_prefill", "_decode", "_join_splits"}
KERNELS |= {"_prepare_batch"}
SHARED_MEMORY = 99 << 10  # for one program, on the cards since Ampere that have the least
ROWS = 300
EXTRAS = {"window": 4096, "soft_cap": 50.0, "sinks": torch.zeros(32)}


class AbsentDriver:
    def __init__(self, architecture):
        self.get_current_target = lambda: GPUTarget("cuda", architecture, 32)
        self.get_current_device = lambda: f"sm_{architecture}"
        self.get_current_stream = lambda device: 0


@pytest.fixture(params=[80, 90], ids=["sm_80", "sm_90"])
def compiled(request, monkeypatch):
    """While it lasts, a launch only compiles its kernel, and adds it to this list."""
    kernels, run = [], JITFunction.run
    monkeypatch.setattr(driver, "_active", AbsentDriver(request.param))
    monkeypatch.setattr(
        JITFunction,
        "run",
        lambda *args, **options: kernels.append(run(*args, **options | {"warmup": True})),
    )
    yield kernels
    assert {kernel.metadata.target.arch for kernel in kernels} == {request.param}


def layer(dtype, size, extras):
    """Returns what runs one layer of 32 heads on chunks of the given (start, end)."""
    spec = AttentionSpec(kv_heads=8, key_size=size, value_size=size, scale=0.1, **extras)
    cache = TorchBackend(torch.device("cpu"), dtype).allocate_cache(spec, 1)
    widths = (4096, 48 * size, 32 * size, 2 * 14336, size // 2, 16)
    hidden, qkv, out, gate_up, angles, narrow = (torch.zeros(ROWS, n, dtype=dtype) for n in widths)
    q, k, v = qkv.split([32 * size, 8 * size, 8 * size], dim=1)

    def describe(ops):
        ops.rms_norm(q, hidden[0, :size], 1e-5, q)
        if not extras:
            ops.rotate(qkv[:, : 40 * size], size, angles, angles)
        ops.attend(q, k, v, cache, out)
        ops.linear(narrow, Weights(torch.zeros(4096, 16, dtype=dtype), None), hidden, add=True)
        ops.rms_norm(hidden, hidden[0], 1e-5, hidden)
        ops.activate(gate_up[:, :14336], SILU, gate_up[:, 14336:], gate_up[:, :14336])

    def run(*spans):
        chunks = [Chunk(0, [0] * end, start, end, [0] * blocks_for(end), 0) for start, end in spans]
        batch = Stager(SimulatedGpu(), 1, 512, ROWS).stage(chunks)
        fusion.run(fusion.fuse(describe), len(batch.token_ids), batch)

    return run


QUICK = {("bfloat16", 128, "plain"), ("float16", 64, "extras"), ("bfloat16", 512, "plain")}
SHAPES = [
    pytest.param(*shape, marks=() if shape in QUICK else pytest.mark.slow)
    for dtype in ("bfloat16", "float16", "float32")
    for size in (64, 80, 128, 256, 512)
    for shape in ((dtype, size, "plain"), (dtype, size, "extras"))
]


@pytest.mark.parametrize(("dtype", "size", "kind"), SHAPES)
def test_every_kernel_compiles_and_fits(compiled, dtype, size, kind):
    layer(getattr(torch, dtype), size, EXTRAS if kind == "extras" else {})((0, 200), (70, 71))
    assert {kernel.name for kernel in compiled} == KERNELS
    for kernel in compiled:
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_MEMORY, kernel.name
        if kernel.name in ("_prefill", "_decode") and dtype != "float32":
            assert "mma" in kernel.asm["ptx"], "it does not use the tensor cores"


@pytest.mark.parametrize("vocabulary", [211, 151_936])
def test_sampling_compiles_once(compiled, vocabulary):
    state = sampling.SamplingState.allocate(torch.zeros(2, 2, dtype=torch.int32), 16, vocabulary)
    for rows in (1, 3, 16):
        plan = torch.zeros(rows * sampling.PLAN_WIDTH.value, dtype=torch.float64)
        logits = torch.zeros(rows, vocabulary, dtype=torch.bfloat16)
        sampling.sample(logits, plan, state.marks, vocabulary // 32 + 1, state)
    assert len({kernel.hash for kernel in compiled}) == 3


def assert_fit(compiled, *names):
    assert {kernel.name for kernel in compiled} >= set(names)
    for kernel in compiled:
        assert kernel.metadata.shared <= SHARED_MEMORY, kernel.name


KINDS = ["int4", *(pytest.param(x, marks=pytest.mark.slow) for x in ("int8", "table"))]


@pytest.mark.parametrize("kind", [*KINDS, "fp8", "fp8 groups"])
def test_quantized_linears_compile_and_fit(compiled, monkeypatch, kind):
    monkeypatch.setattr(torch, "_scaled_mm", lambda *arguments, **options: None)
    weights = packed_weights(kind, 128, 512)[0]
    for rows in (1, 64, 128, 129):
        linear.linear(torch.zeros(rows, 512, dtype=torch.bfloat16), weights)
    on_fp8_cores = kind == "fp8" and compiled[0].metadata.target.arch == 90
    assert_fit(compiled, *["_round_to_fp8"] if on_fp8_cores else ["_packed_linear", "_unpack"])


@pytest.mark.parametrize("kind", ["plain", *KINDS])
def test_grouped_products_compile_and_fit(compiled, kind):
    weights = packed_weights(kind, 4, 128, 512, dtype=torch.bfloat16)[0]
    for rows in (2, 1024):
        x, groups = (
            torch.zeros(rows, 512).bfloat16(),
            grouped.Groups.sort(torch.zeros(rows).long(), 4),
        )
        grouped.grouped_linear(x, weights, groups, x[:, :128], gather=2, scatter=True, add=True)
    assert_fit(compiled, "_grouped_linear")


def test_recurrent_layers_compile(compiled):
    x, spans = torch.zeros(4, 1024, dtype=torch.bfloat16), torch.zeros(1, 4, dtype=torch.int32)
    recurrent.convolve(x, x.T.contiguous(), x[0], x[None, :3], spans, x, silu=True)
    for delta_rule, longest in ((False, None), (True, None), (True, 1024)):
        states, gates = torch.zeros(1, 8, 128, 128), torch.zeros(4, 8)
        recurrent.recur(
            x, x, x, gates, gates, states, spans, x, delta_rule=delta_rule, longest=longest
        )
    assert_fit(compiled, "_convolve", "_recur")


@pytest.mark.slow
@pytest.mark.parametrize("delta_rule", [False, True])
def test_the_librarys_recurrences_compile_once(chunkwise, compiled, delta_rule):
    x, gates = torch.zeros(2048, 8 * 128, dtype=torch.bfloat16), torch.zeros(2048, 8)
    hashes = []
    for rows in (1025, 2048):
        inputs = (x[:rows, :512], x[:rows, :512], x[:rows], gates[:rows], gates[:rows])
        chunkwise.recur(*inputs, torch.zeros(8, 128, 128), x[:rows], delta_rule=delta_rule)
        hashes.append({kernel.hash for kernel in compiled})
    assert hashes[0] == hashes[1]
    assert_fit(compiled, "chunk_fwd_kernel_o")


def test_the_benchmark_of_the_host_runs(compiled, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    benchmark = import_module("gpu_host")
    for name, value in {"ROUNDS": 1, "STEPS": 2, "CASES": {"1": (1, 20), "3": (3, 20)}}.items():
        monkeypatch.setattr(benchmark, name, value)
    with torch.inference_mode():
        benchmark.measure(benchmark.null_engine)
    assert json.loads(capsys.readouterr().out).keys() == {"1", "3"}


def test_no_later_step_compiles_again(compiled):
    run = layer(torch.bfloat16, 128, {})
    run((0, 200), (70, 71))
    first = {kernel.hash for kernel in compiled}
    run((0, 1))
    run((0, 17))
    run((0, 256), (5000, 5003))
    for sequences in (3, 8, 16, 33, 128):
        run(*[(15, 16)] * sequences)
    assert {kernel.hash for kernel in compiled} == first
