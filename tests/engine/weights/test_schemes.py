"""Quantized safetensors, against transformers on the weights that their makers unpack."""

from copy import deepcopy

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from support import schemes
from support.engines import assert_matches, generate, load, request, save_tiny
from tokenlane import ConfigError
from tokenlane.engine.backends.cpu.backend import NativeBackend
from tokenlane.engine.backends.torch_backend import TorchBackend
from tokenlane.engine.weights.opening import open_weights

CPU = torch.device("cpu")
SIZES = {
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_key_value_heads": 4,
}
DOWN = "model.layers.1.mlp.down_proj"
CASES = [
    *((schemes.compressed_tensors, preset) for preset in schemes.FORMATS),
    (schemes.transformers_fp8, ""),
    (schemes.modelopt, "FP8"),
    (schemes.modelopt, "NVFP4"),
    (schemes.awq, ""),
    *(
        (schemes.gptq, x)
        for x in ("", "asymmetric desc_act", "asymmetric v2 ragged", "asymmetric 8")
    ),
]


def quantized(folder, maker, variant, model_type="llama"):
    reference = deepcopy(save_tiny(folder, model_type, **SIZES))
    values = schemes.quantize_checkpoint(folder, maker, variant)
    reference.load_state_dict(values, strict=False)
    return reference, values


@pytest.mark.parametrize(("maker", "variant"), CASES)
@torch.no_grad()
def test_each_scheme_stays_packed_with_its_makers_values(tmp_path, maker, variant):
    reference, values = quantized(tmp_path, maker, variant)
    source = open_weights(str(tmp_path), tmp_path, AutoConfig.from_pretrained(tmp_path), CPU)
    for name, expected in values.items():
        matrix = source.read_matrix(name)
        for backend in (NativeBackend(), TorchBackend(CPU, torch.float32)):
            packed = backend.pack(matrix)
            assert packed.data.nbytes < 1.2 * expected.numel()
            rows = backend.lookup(packed, torch.arange(len(expected)))
            rows = rows if matrix.order is None else rows[:, matrix.order.argsort()]
            torch.testing.assert_close(
                rows.to(expected.dtype),
                expected,
                atol=1e-6,
                rtol=2 * torch.finfo(expected.dtype).eps,
            )
        reference.get_parameter(name).copy_(rows)  # Some makers round their result to bf16.
    for options, tolerance in (({"kernels": "torch"}, 2e-3), ({"dtype": "float32"}, 0.1)):
        engine, ready = load(tmp_path, **options)
        assert "the fast path" in ready.notes[0]
        assert "stay packed" in ready.notes[1]
        assert_matches(reference, generate(engine, [request(range(20, 60))])[0], tolerance)


@pytest.mark.parametrize(
    ("maker", "variant"), [(schemes.gptq, "desc_act"), (schemes.modelopt, "FP8")]
)
def test_outside_the_fast_path_they_are_unpacked(tmp_path, maker, variant):
    reference, _ = quantized(tmp_path, maker, variant, "gemma2")
    engine, ready = load(tmp_path, kernels="torch")
    assert "quantized weights become torch.float32" in " ".join(ready.notes)
    assert_matches(reference, generate(engine, [request(range(20, 60))])[0], 2e-3)


@pytest.mark.parametrize(
    ("part", "change", "said"),
    [
        ("scales", None, "as GPTQ: it has no `scales`"),
        ("scales", lambda x: x[:, :5].clone(), "128 outputs, but scales for 5"),
        ("scales", lambda x: x * torch.inf, "is damaged"),
        ("g_idx", torch.zeros_like, "groups of uneven sizes"),
        ("pre_quant_scale", lambda _: torch.ones(384), "its weights hold `.*pre_quant_scale`"),
    ],
)
def test_a_layer_that_does_not_fit_its_scheme_is_named(tmp_path, part, change, said):
    quantized(tmp_path, schemes.gptq, "")
    tensors = {name: x.clone() for name, x in load_file(tmp_path / "model.safetensors").items()}
    old = tensors.pop(f"{DOWN}.{part}", None)
    save_file(
        tensors | ({f"{DOWN}.{part}": change(old)} if change else {}),
        tmp_path / "model.safetensors",
    )
    with pytest.raises(ConfigError, match=said) as refusal:
        load(tmp_path)
    assert DOWN in str(refusal.value)
