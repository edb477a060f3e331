"""`--define`, and `Format` objects given to `build`."""

import ctypes
import subprocess
import sys

import numpy as np
import pytest

from rowloom.codegen import build
from rowloom.codegen.files.metadata import stored_metadata
from rowloom.codegen.files.stream import TensorStream
from rowloom.codegen.files.writer import write_gguf
from rowloom.codegen.library import checking
from rowloom.codegen.library.user_formats import BUILT_IN, define, define_files, forget_format, user_formats
from rowloom.runtime import Kernels, RowloomError, Tensor
from rowloom.runtime.gguf.file import GgufFile
from rowloom.runtime.gguf.tensor_types import tensor_type
from rowloom.schedules.formats import FORMATS, Format, Scheme, bits
from rowloom.schedules.formats.fingerprint import fingerprint
from rowloom.schedules.formats.random_weights import random_weights
from rowloom.schedules.formats.validation import validate
from tiny_models import write_talking_model

EXAMPLE = """\
from rowloom.schedules.formats import Format, Scheme, bits

Q3_0 = Format("Q3_0", Scheme(lambda q: q - 4), "D f16[1], QL u8[8], QH u8[4]", type_id=500, d=lambda D: D[0],
              q=lambda QL, QH, k: bits(QL[k%8], 2*(k//8), 2) + 4*bits(QH[k%4], k//4, 1))
"""


@pytest.fixture(autouse=True)
def forget_afterwards():
    yield
    forget_all()


def forget_all():
    for name in FORMATS.keys() - BUILT_IN.keys():
        forget_format(name)


def example(*changes):
    source = EXAMPLE
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert old in source
        source = source.replace(old, new)
    return source


def format_of(source):
    exec(source, scope := {})
    return scope["Q3_0"]


def written(folder, source, name="formats.py"):
    (folder / name).write_text(source)
    return folder / name


def example_weights(data, rows, zero=4):
    blocks, k = data.reshape(-1, 14), np.arange(32)
    codes = (blocks[:, 2 + k % 8] >> 2 * (k // 8) & 3) + 4 * (blocks[:, 10 + k % 4] >> k // 4 & 1)
    return (blocks[:, :2].copy().view(np.float16).astype(np.float64) * (codes - zero)).reshape(rows, -1)


def test_a_format_object_builds_and_a_changed_one_builds_anew():
    libraries = []
    for zero in (4, 3):
        format = format_of(example("q - 4", f"q - {zero}"))
        libraries.append(kernels := Kernels.load(build("native", [format, "F32"])))
        data = random_weights(format, 48, 96, np.random.default_rng(0))
        w, expected = Tensor(data, "Q3_0", 48, 96), example_weights(data, 48, zero)
        assert np.array_equal(kernels.dequantize(w), expected)
        faster = kernels.repack(w, kernels.fastest_layout(w))
        assert faster.format.startswith("Q3_0_W")
        np.testing.assert_allclose(kernels.matmul(faster, np.eye(96)), expected.T, rtol=1e-6)
        assert kernels.library.rowloom_row_size(500, ctypes.c_int64(96)) == 42
    with pytest.raises(RowloomError, match="no Q3_0 kernels"):
        libraries[0].dequantize(w)


@pytest.fixture
def model(tmp_path):
    """A model with one matrix in the example's format."""
    source = GgufFile.open(write_talking_model(tmp_path / "floats.gguf"))
    define_files([written(tmp_path, EXAMPLE)])
    tensors = {name: TensorStream.of_stored(tensor) for name, tensor in source.tensors.items()}
    query = tensors["blk.0.attn_q.weight"]
    tensors[query.name] = query.transformed(
        tensor_type("Q3_0"),
        lambda _, rows: random_weights(FORMATS["Q3_0"], len(rows), query.cols, np.random.default_rng(0)),
    )
    write_gguf(tmp_path / "model.gguf", stored_metadata(source), list(tensors.values()))
    forget_all()
    return tmp_path / "model.gguf"


def test_a_file_runs_with_its_definition_and_with_no_other(model, command, tmp_path):
    run = ["run", "-m", model, "-p", "hi", "-n", 4, "--temp", 0]
    assert command(*run, "--define", tmp_path / "formats.py").strip()
    assert "Q3_0" in command("info", "-m", model, "--define", tmp_path / "formats.py")
    assert "'Q3_0'" in (refusal := command(*run, status=1)) and "--define" in refusal
    other = written(tmp_path, example("q - 4", "q - 3"), "other.py")
    assert "another definition" in command(*run, "--define", other, status=1)


def test_the_runtime_alone_learns_a_format_from_a_build(model, command, tmp_path):
    command("build", "-m", model, "--define", tmp_path / "formats.py", "--out", tmp_path / "kernels")
    (tmp_path / "formats.py").unlink()
    program = (
        "import sys; from rowloom.runtime import Kernels, Model;"
        "print(Model.load(sys.argv[1], Kernels.load(sys.argv[2])).logits([1, 2]).shape[0]);"
        "assert 'rowloom.schedules' not in sys.modules"
    )
    assert subprocess.check_output([sys.executable, "-c", program, model, tmp_path / "kernels"]) == b"2\n"


def test_check_takes_a_definition(command, tmp_path):
    output = command("check", "--formats", "q3_0,F32", "--define", written(tmp_path, EXAMPLE))
    assert [line.split()[1:3] for line in output.splitlines()] == [["F32", "ok,"], ["Q3_0", "ok,"]]


def test_checking_finds_kernels_that_differ_from_the_definition():
    kernels = Kernels.load(build("native", [format_of(EXAMPLE), "F32"]))
    assert checking.first_fault(kernels, FORMATS["Q3_0"]) is None
    assert "the decoder gives" in checking.first_fault(kernels, format_of(example("k//4, 1", "7 - k//4, 1")))
    multiply = kernels.matmul
    kernels.matmul = lambda w, x: multiply(w, x) * (1.001 if len(x) > 16 else 1)
    assert "the product with 37 tokens" in checking.first_fault(kernels, FORMATS["Q3_0"])


def test_a_build_that_fails_its_check_is_not_kept(monkeypatch, tmp_path):
    monkeypatch.setattr(checking, "check_library", lambda *_: [checking.Finding("Q3_0", (), "it is wrong")])
    for _ in range(2):
        with pytest.raises(RowloomError, match="format Q3_0: on .*, it is wrong"):
            build("native", [format_of(EXAMPLE)], tmp_path / "out", static=True)
    assert not list((tmp_path / "out").iterdir())


MISTAKES = {
    "overlap in bit 0 of QL[0]": ("QL[k%8]", "QL[k%4]"),
    "overlap in bit 0 of D[0]": ("QH, k:", "D, k:", "QH[k%4]", "D[0]"),
    "the bits of two added values overlap": ("4*bits", "2*bits"),
    "gap among its bits": ("4*bits", "8*bits"),
    "q of column 24: bits 9 to 10 are outside a value of 8 bits": ("2*(k//8)", "3*(k//8)"),
    "q of column 4: QH[4] is outside a field of 4 elements": ("QH[k%4]", "QH[k%8]"),
    "from 0 to 280, which does not fit a signed byte": ("q - 4", "40*q"),
    "must give integers": ("q - 4", "q - 3.5"),
    "the type id 2 is in use by Q4_0": ("500", "2"),
    "in use by a layout of Q4_0": ("500", "1002"),
    "outside 400": ("500", "44"),
    "such as type_id=500": ("type_id=500,", ""),
    "not 48": ("type_id", "columns=48, type_id"),
    "not 2": ("type_id", "rows=2, type_id"),
    "takes j, which is no field and no position": ("QH, k:", "QH, k, j:"),
    "takes m, which has no place": ("q - 4", "q - 4, bias=lambda m: m"),
    "may only use + - * /": ("q - 4", "q - 4, lambda d: 2**d"),
    "d differs between columns 0 and 8": ("f16[1]", "f16[4]", "lambda D: D[0]", "lambda D, o: D[o]"),
    "'QH u7[4]' is no field": ("QH u8", "QH u7"),
    "are needed in place of int": ("k//4, 1)", "k//4, 1) + 1"),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_mistake_is_named_in_one_line(cause, command, tmp_path):
    message = command("build", "--define", written(tmp_path, example(*MISTAKES[cause])), status=1)
    assert cause in message and "format Q3_0: " in message and message.count("\n") == 1


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("x = (", "line 1: '(' was never closed"),
        ("\nimport absent_module", "line 2: ModuleNotFoundError"),
        ("from rowloom.schedules.formats.plain import Q4_0", "defines no format"),
        (example('"Q3_0"', '"Q4_0"'), "format Q4_0: the name is in use"),
        (EXAMPLE + example("Q3_0", "OTHER"), "format OTHER: the type id 500 is in use by Q3_0"),
    ],
)
def test_a_bad_file_is_named_in_one_line(source, cause, command, tmp_path):
    message = command("info", "--define", written(tmp_path, source), status=1)
    assert cause in message and message.count("\n") == 1
    assert FORMATS.keys() == BUILT_IN.keys()


def test_rows_that_share_their_bytes_are_refused():
    places = {"d": lambda D, r: D[r], "q": lambda Q, k, r: bits(Q[k], 2 * r, 2)}
    with pytest.raises(RowloomError, match="each row's bits of Q must lie"):
        define([Format("SHARED", Scheme(lambda q: q), "D f16[4], Q u8[32]", 4, type_id=500, **places)])


@pytest.mark.parametrize(
    "name", [name for name in FORMATS if FORMATS[name].rows == 1] + ["Q6_0_R4", "IQ1_S_R4"]
)
def test_the_packages_own_formats_keep_the_rules(name):
    assert validate(FORMATS[name]) is None


def test_the_fingerprint_follows_the_meaning_alone():
    """Users' files hold it, so it is pinned."""
    respelled = example(
        "QL", "LOW", "q - 4", "-4 + q, lambda d: 2*d/2, coarsest_run=64", "k//4", "t", "k:", "k, t:"
    )
    assert fingerprint(format_of(EXAMPLE)) == fingerprint(format_of(respelled)) == "99f1f5076d9e9dec"
    changes = [("q - 4", "q - 3"), ("q - 4", "q - 4, lambda d: d/2"), ("f16", "bf16"), ("k//4,", "7 - k//4,")]
    assert len({fingerprint(format_of(example(*change))) for change in [(), *changes]}) == 5


def test_an_accuracy_setting_is_part_of_the_caches_key():
    keys = {
        repr(user_formats(define([format_of(source)])))
        for source in (EXAMPLE, EXAMPLE, example("q - 4", "q - 4, coarsest_run=64"))
    }
    assert len(keys) == 2


def three_bits(Q, k):
    return bits(Q[k], 0, 3)


def test_a_named_function_reaches_a_process_that_cannot_import_its_module():
    format = Format(
        "NAMED", Scheme(lambda q: q), "D f16[1], Q u8[32]", type_id=500, d=lambda D: D[0], q=three_bits
    )
    (sent,) = user_formats(define([format]))
    program = "import pickle, sys; print(len(pickle.load(sys.stdin.buffer).locate('q', 5).bits))"
    assert subprocess.check_output([sys.executable, "-P", "-c", program], input=sent.pickled) == b"3\n"


def test_listings_show_the_definition_and_the_vector_code():
    listings = build("generic", [format_of(EXAMPLE)], emit=True) / "kernels"
    defined, decoder = (listings / "decode_Q3_0_generic.tir").read_text().split("# decode, as scheduled")
    assert "bits_of_q" in defined and "v_column // 32 * 14" in defined and "generic" not in defined
    assert "T.Shuffle" in decoder
    assert "T.Shuffle" in (listings / "repack_Q3_0_Q3_0_W8_generic.tir").read_text()
