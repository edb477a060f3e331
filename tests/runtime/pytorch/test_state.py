"""Saving and loading layers. These skip without the `torch` extra."""

import hashlib
from pathlib import Path

import numpy as np
import pytest

from rowloom.runtime import Tensor

torch = pytest.importorskip("torch")
from safetensors.torch import load_file  # noqa: E402

from rowloom.runtime.pytorch import Linear, replace_linears  # noqa: E402

# The state of seeded layers, from the version that saved them packed, and the weights that they had there.
PACKED_STATE = Path(__file__).with_name("packed_state.safetensors")
PACKED_WEIGHTS = {
    "F32": "8fadaf939447309a",
    "F16": "5c34c3ecd622a66b",
    "BF16": "e2600513ee7b80a7",
    "Q8_0": "69b3cb25ef395dfe",
    "Q5_1": "8de13388571eadf6",
    "Q5_0": "f0ad11b629423cf9",
    "Q4_1": "81961a06a2dd9795",
    "Q4_0": "6e242c4b897aee4e",
    "MXFP4": "e38884a085b24ebd",
    "odd_rows": "c48251992fcddf36",
    "IQ6_K": "f668cc9d1b4d4ed1",
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def make_layer(kernels, format, rows=32, bias=True):
    if not kernels.supports(format):
        pytest.skip(f"needs {format} among --formats")
    if format != "IQ6_K":
        return Linear.from_torch(kernels, torch.nn.Linear(64, rows, bias=bias), format)
    blocks = torch.randint(32, (rows, 212), dtype=torch.uint8).numpy()
    return Linear(kernels, Tensor(blocks, format, rows, 256))


def assert_same(first, second):
    x = torch.randn(3, first.in_features)
    assert torch.equal(first.weight, second.weight) and torch.equal(first(x), second(x))


@pytest.mark.parametrize("format", [name for name in PACKED_WEIGHTS if name != "odd_rows"])
def test_the_state_restores_a_layer_exactly(kernels, format):
    first, second = make_layer(kernels, format, 256), make_layer(kernels, format, 256)
    second.load_state_dict(first.state_dict())
    assert_same(first, second)


def test_the_state_is_that_of_the_stock_layer(kernels):
    layer, stock = make_layer(kernels, "Q8_0"), torch.nn.Linear(64, 32)
    expected = Linear.from_torch(kernels, stock, "Q8_0")
    other = make_layer(kernels, "Q8_0")
    other.load_state_dict(stock.state_dict())
    assert_same(other, expected)
    stock.load_state_dict(layer.state_dict())
    assert torch.equal(stock.weight, layer.weight) and torch.equal(stock.bias, layer.bias)


def test_weights_from_a_file_keep_their_bytes_unless_edited(kernels):
    blocks = np.random.default_rng(0).integers(32, size=32 * 2 * 34, dtype=np.uint8)
    plain = Tensor(blocks, "Q8_0", 32, 64)  # no code is 127, so rounding again would choose other scales
    first, second = Linear(kernels, kernels.repack(plain, "Q8_0_R8")), make_layer(kernels, "Q8_0", bias=False)
    second.load_state_dict(state := first.state_dict())
    assert_same(first, second)
    assert second.state_dict()["Q8_0"].numpy().tobytes() == blocks.tobytes()
    second.load_state_dict(state | {"weight": torch.zeros(32, 64)})
    assert not second.weight.any()


@pytest.mark.parametrize("name", PACKED_WEIGHTS)
def test_a_packed_state_of_an_earlier_version_loads_whole(kernels, name):
    state = {key: value for key, value in load_file(PACKED_STATE).items() if key.startswith(f"{name}.")}
    format, rows = ("Q4_1", 3) if name == "odd_rows" else (name, 32)
    layer = make_layer(kernels, format, rows, bias=name == "Q8_0")
    torch.nn.ModuleDict({name: layer}).load_state_dict(state)
    weights = layer.weight.numpy() + 0  # without negative zeros
    assert hashlib.sha256(weights.tobytes()).hexdigest()[:16] == PACKED_WEIGHTS[name]


@pytest.mark.parametrize(
    "state, cause",
    [
        ({"F16_W16": torch.zeros(4096, dtype=torch.uint8)}, r"(?s)Missing key.*Unexpected key.*F16_W16"),
        ({"BF16_R16": torch.zeros(64, dtype=torch.uint8)}, "4096 bytes, not 64"),
        ({"weight": torch.zeros(64, 32)}, r"shape \[64, 32\]"),
    ],
)
def test_the_state_of_another_layer_is_refused(kernels, state, cause):
    layer = make_layer(kernels, "BF16", bias=False)
    before = layer.weight
    with pytest.raises(RuntimeError, match=cause):
        layer.load_state_dict(state)
    assert torch.equal(layer.weight, before)


@pytest.mark.parametrize(
    "family, format, dtype, tied, shard_size",
    [
        ("llama", "Q8_0", torch.float32, True, "1GB"),
        ("llama", "BF16", torch.bfloat16, True, "40KB"),
        ("llama", "BF16", torch.float32, False, "40KB"),
        ("gpt2", "Q8_0", torch.float32, True, "40KB"),
    ],
)
def test_from_pretrained_gets_back_what_was_saved(kernels, tmp_path, family, format, dtype, tied, shard_size):
    transformers = pytest.importorskip("transformers")
    sizes = dict(hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=2)
    config = transformers.AutoConfig.for_model(family, **sizes, vocab_size=96, tie_word_embeddings=tied)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    names = replace_linears(model, kernels, format)
    model.save_pretrained(tmp_path, max_shard_size=shard_size)

    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values()) and loaded.dtype == dtype
    tokens = torch.randint(96, (2, 11))
    expected = model(tokens).logits
    torch.testing.assert_close(
        loaded(tokens).logits, expected, atol=0.02 * expected.abs().max().item(), rtol=0
    )
    assert replace_linears(loaded, kernels, format) == names
    assert torch.equal(loaded(tokens).logits, expected)
