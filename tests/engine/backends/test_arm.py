"""The Arm builds of the C kernels, under qemu-user, against this machine's portable build."""

import ctypes
import shutil
import struct
import subprocess
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from support import mixers
from support.native import READERS, activations, gguf_matrix
from support.paths import ROOT
from support.servers import missing
from tokenlane.engine.backends.cpu.backend import NativeBackend
from tokenlane.engine.backends.cpu.kernels import binding
from tokenlane.engine.backends.operands import SILU, AttentionSpec
from tokenlane.engine.scheduling.batch import Chunk
from tokenlane.engine.weights.quantized import QuantizedMatrix, quantize

KERNELS = ROOT / "engine/backends/cpu/kernels"
# Each with a CPU that can run it and no more.
BUILDS = {"cortex-a72": "-march=armv8-a", "neoverse-n1": "-march=armv8.2-a+dotprod"}


class Image:
    """Copies of all that a call points to, with its pointers turned into offsets."""

    def __init__(self, tensors):
        self.data, self.pointers, self.regions = bytearray(), [], []
        for tensor in tensors:
            reach = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
            if not self.place_of(tensor.data_ptr()):
                self.add(tensor.data_ptr(), reach * tensor.itemsize)

    def add(self, address, size):
        self.data += bytes(64 - len(self.data) % 64)
        self.regions.append((address, size, len(self.data)))
        self.data += ctypes.string_at(address, size)
        return self.regions[-1][2]

    def place_of(self, address):
        inside = (
            at + address - first
            for first, size, at in self.regions
            if first <= address < first + size
        )
        return next(inside, None)

    def add_struct(self, value):
        """What it points to must be there already. No number in a struct looks like an address."""
        start = self.add(ctypes.addressof(value), ctypes.sizeof(value))
        for at in range(start, len(self.data), 8):
            if place := self.place_of(struct.unpack_from("q", self.data, at)[0]):
                struct.pack_into("q", self.data, at, place)
                self.pointers.append(at)
        return start


def require(program):
    return shutil.which(program) or missing(program)


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder, compiler = tmp_path_factory.mktemp("arm"), require("aarch64-linux-gnu-gcc")
    sources = [Path(__file__).with_name("replay.c"), *KERNELS.glob("*.c")]
    common = [compiler, "-O1", "-std=gnu11", "-fopenmp", "-static", f"-I{KERNELS}", *sources, "-lm"]
    compilers = [
        subprocess.Popen([*common, flag, "-o", folder / cpu]) for cpu, flag in BUILDS.items()
    ]
    assert not any([each.wait() for each in compilers])  # noqa: C419 (all must be waited for)
    return folder


def check(programs, describe, rows, outputs, batch=None):
    """`describe` writes to `outputs`, which come before any view of them that it uses."""
    tensors, backend, data_ptr = list(outputs), NativeBackend("portable"), torch.Tensor.data_ptr
    with (
        patch.object(torch.Tensor, "data_ptr", lambda x: tensors.append(x) or data_ptr(x)),
        patch.object(backend, "library") as library,
    ):
        run = backend.record(describe)
        run(rows, batch)
    operations, count, layout, _ = library.tokenlane_run.call_args.args
    image = Image(tensors)
    for operation in operations:
        arguments = binding.KINDS[operation.kind].from_address(operation.arguments)
        if isinstance(arguments, binding.Linear):
            image.add_struct(arguments.layout.contents)
        elif isinstance(arguments, binding.Route):
            image.add_struct(arguments.groups.contents)
        elif isinstance(arguments, binding.Adapt):
            for first, adapters in ((arguments.outputs, 1), (arguments.matrices, 3)):
                array = type(first.contents) * (adapters * arguments.projections)
                image.add_struct(array.from_address(ctypes.addressof(first.contents)))
        image.add_struct(arguments)
    places = image.add_struct(operations), count, image.add_struct(layout)
    given = struct.pack("5q", len(image.data), len(image.pointers), *places) + image.data
    given += struct.pack(f"{len(image.pointers)}q", *image.pointers)
    run(rows, batch)
    for cpu, flag in BUILDS.items():
        command = [require("qemu-aarch64"), "-cpu", cpu, programs / cpu]
        done = subprocess.run(command, input=given, capture_output=True, check=True)
        assert int(done.stderr) == ("dotprod" in flag)
        for expected in outputs:
            at = image.place_of(expected.data_ptr())
            found = torch.frombuffer(
                bytearray(done.stdout[at : at + expected.nbytes]), dtype=torch.float32
            )
            torch.testing.assert_close(
                found.view_as(expected), expected, atol=2e-5 * expected.abs().max(), rtol=0
            )


@pytest.mark.parametrize("rows", [1, 3, 13])
def test_every_layout_of_weights(programs, rows):
    torch.manual_seed(0)
    backend, weight, x = NativeBackend("portable"), torch.randn(37, 768), activations(rows, 768)
    matrices = [gguf_matrix(kind, 37, 768)[0] for kind in READERS]
    matrices += [weight, weight.half(), weight.bfloat16()]
    matrices.append(QuantizedMatrix((37, 768), lambda some: quantize(weight[some], "fp8", 128)))
    packed, outputs = list(map(backend.pack, matrices)), [torch.zeros(rows, 37) for _ in matrices]

    def describe(ops):
        for weights, out in zip(packed, outputs, strict=True):
            ops.linear(x, weights, out)

    check(programs, describe, rows, outputs)


def test_the_other_operations(programs):
    torch.manual_seed(0)
    backend, spec = (
        NativeBackend("portable"),
        AttentionSpec(kv_heads=2, key_size=22, value_size=22, scale=0.2),
    )
    cache, batch = (
        backend.allocate_cache(spec, 4),
        backend.stage([Chunk(0, [0] * 50, 0, 50, [2, 0, 3, 1], 0)]),
    )
    qkv, cos, sin, weight = (
        torch.randn(50, 176),
        torch.randn(50, 11),
        torch.randn(50, 11),
        torch.randn(22),
    )
    mixed, gated = torch.zeros(50, 88), torch.zeros(50, 44)

    def describe(ops):
        ops.attend(*qkv.split([88, 44, 44], 1), cache, mixed)
        ops.rms_norm(qkv, weight, 1e-5, qkv)
        ops.rotate(qkv, 22, cos, sin)
        ops.activate(mixed[:, :44], SILU, mixed[:, 44:], gated)
        ops.add(mixed[:, :44], 0.5, gated)

    check(programs, describe, 50, [qkv, mixed, gated], batch)


@pytest.mark.parametrize(
    "name", ["experts", "convolution", "delta net", "mamba", "adapters", "gelu"]
)
def test_experts_recurrent_state_and_adapters(programs, name):
    describe, outputs = mixers.prepare(name, backend := NativeBackend("portable"))
    check(programs, describe, mixers.ROWS, outputs, backend.stage(mixers.CHUNKS))
