"""PyTorch's tensors and layers. These skip without the `torch` extra."""

import copy
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rowloom.runtime import Kernels, RowloomError, Tensor

torch = pytest.importorskip("torch")
from rowloom.runtime.pytorch import Linear, replace_linears  # noqa: E402

IDENTITY = Tensor(np.eye(32, dtype="f"), "F32", 32, 32)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def assert_close(found, expected, share=0.02):
    assert found.shape == expected.shape and found.dtype == expected.dtype
    assert (found - expected).abs().max() <= share * expected.abs().max()


def test_matmul_reads_a_tensor_where_it_lies(kernels, monkeypatch):
    x, addresses, multiply = torch.randn(3, 32), [], kernels.library.rowloom_pool_matmul

    def spy(*arguments):
        addresses.append(arguments[2])
        multiply(*arguments)

    monkeypatch.setattr(kernels.library, "rowloom_pool_matmul", spy)
    assert (kernels.matmul(IDENTITY, x, threads=2) == x.numpy()).all()
    assert addresses == [x.data_ptr()]


def test_matmul_takes_strided_tensors(kernels):
    x = torch.randn(32, 5, dtype=torch.float16).T
    assert (kernels.matmul(IDENTITY, x) == x.numpy()).all()


@pytest.mark.parametrize("options", [{"dtype": torch.bfloat16}, {"requires_grad": True}, {"device": "meta"}])
def test_matmul_says_what_to_do_with_other_tensors(kernels, options):
    with pytest.raises(RowloomError, match=r"detach\(\).float\(\).cpu\(\)"):
        kernels.matmul(IDENTITY, torch.ones(32, **options))


@pytest.mark.parametrize("format", ["BF16", "q8_0"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(), (0,), (2, 19)])
def test_a_layer_matches_pytorch(kernels, format, dtype, shape):
    layer, x = torch.nn.Linear(96, 48, dtype=dtype), torch.randn(*shape, 96, dtype=dtype)
    with torch.no_grad():
        found, expected = Linear.from_torch(kernels, layer, format)(x), layer(x)
    torch.testing.assert_close(found, expected, atol=0.04, rtol=0)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("tokens", [1, 5, 700])
def test_any_threads_give_the_same_bits(kernels, set_threads, monkeypatch, tokens):
    layer = Linear.from_torch(kernels, torch.nn.Linear(96, 400, bias=False), "Q8_0")
    x = torch.randn(96, tokens).T
    expected = torch.from_numpy(kernels.matmul(layer.matrix, x))
    for threads in (1, 2, 5):
        set_threads(threads)
        assert torch.equal(layer(x), expected)
    with ThreadPoolExecutor(3) as pool:
        assert all(torch.equal(y, expected) for y in pool.map(layer, [x] * 6))
    monkeypatch.setattr("rowloom.runtime.pytorch.PARALLEL", None)
    assert torch.equal(layer(x), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="PyTorch may lack OpenMP here")
def test_a_layer_runs_on_pytorchs_threads(native_build, set_threads):
    layer = Linear(Kernels.load(native_build), IDENTITY)
    set_threads(3)
    before = set(threading.enumerate())
    assert torch.equal(layer(torch.eye(32)), torch.eye(32))
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize(
    "x", [torch.ones(2, 16), torch.ones(()), torch.ones(32, device="meta"), torch.ones(32, dtype=torch.int32)]
)
def test_a_layer_refuses_other_inputs(kernels, x):
    with pytest.raises(RowloomError, match=r"takes floats on the CPU shaped \[..., 32\]"):
        Linear(kernels, IDENTITY)(x)


def test_two_copies_of_the_library_run_beside_pytorch(kernels, native_build, tmp_path):
    second = Kernels.load(shutil.copytree(native_build, tmp_path / "copy"))
    stock, x = torch.nn.Linear(64, 64), torch.randn(9, 64)
    layers = Linear.from_torch(kernels, stock), stock, Linear.from_torch(second, stock)
    assert_close(torch.nn.Sequential(*layers)(x), stock(stock(stock(x))))


def test_gradients_pass_through(kernels):
    layer, x = torch.nn.Linear(64, 32), torch.randn(5, 64, requires_grad=True)
    found, expected = (
        torch.autograd.grad(module(x).square().sum(), x)[0]
        for module in (Linear.from_torch(kernels, layer), layer)
    )
    assert_close(found, expected)


def test_layers_that_do_not_suit_are_left(kernels):
    model = torch.nn.Sequential(torch.nn.Linear(32, 33), torch.nn.Linear(33, 64), torch.nn.Linear(64, 8))
    with pytest.raises(RowloomError, match="choose from"):
        replace_linears(model, kernels, "IQ2_K")
    with pytest.raises(RowloomError, match="rows of 33"):
        Linear.from_torch(kernels, model[1], "Q8_0")
    assert replace_linears(model, kernels, "Q8_0", skip=["2"]) == ["0"]


@pytest.mark.parametrize("format", ["BF16", "Q8_0"])
def test_a_transformers_model(kernels, format):
    transformers = pytest.importorskip("transformers")
    sizes = dict(
        hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=2, vocab_size=100
    )
    stock = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, tie_word_embeddings=True)).eval()
    model, tokens = copy.deepcopy(stock), torch.randint(100, (2, 11))
    assert len(replace_linears(model, kernels, format)) == 15
    assert_close(model(tokens).logits, stock(tokens).logits)
    assert model.generate(tokens[:1], min_new_tokens=3, max_new_tokens=3).shape == (1, 14)


def test_gpt2s_conv1d_is_replaced(kernels):
    transformers = pytest.importorskip("transformers")
    stock = torch.nn.Sequential(transformers.Conv1D(96, 64), transformers.Conv1D(32, 96))
    torch.nn.init.normal_(stock[0].bias, std=0.1)
    model, x = copy.deepcopy(stock), torch.randn(5, 64, requires_grad=True)
    assert replace_linears(model, kernels, "Q8_0") == ["0", "1"]
    assert_close(model[0].weight, stock[0].weight)
    assert_close(model(x), stock(x))
    assert_close(*(torch.autograd.grad(each(x).square().sum(), x)[0] for each in (model, stock)))


def test_a_layer_that_is_used_twice_stays_one(kernels):
    model = torch.nn.Sequential(*[torch.nn.Linear(32, 32)] * 2)
    assert replace_linears(model, kernels) == ["0", "1"]
    assert isinstance(model[0], Linear) and model[0] is model[1]


@pytest.mark.parametrize(
    "model, cause",
    [
        (torch.nn.Sequential(torch.nn.ReLU()), "no linear layer"),
        (torch.nn.Linear(32, 32), "from_torch"),
        (torch.nn.Sequential(torch.nn.Linear(33, 32)), "1 of a shape that Q8_0 cannot hold"),
        (torch.nn.Sequential(torch.nn.Linear(32, 32, device="meta")), "not on the CPU"),
        (torch.nn.MultiheadAttention(32, 2), "subclass"),
    ],
)
def test_replacing_nothing_says_why(kernels, model, cause):
    with pytest.warns(UserWarning, match=f"no layer was replaced: .*{cause}"):
        assert replace_linears(model, kernels, "Q8_0") == []
