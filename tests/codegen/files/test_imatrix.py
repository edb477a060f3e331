import struct

import numpy as np
import pytest

from rowloom.codegen.files.imatrix import ImportanceMatrix
from rowloom.codegen.files.stream import TensorStream
from rowloom.runtime.errors import RowloomError
from tiny_gguf import write_gguf

NAME = b"blk.0.ffn_up_exps.weight"
EXPERTS = TensorStream.of_floats(NAME.decode(), np.zeros((2, 8, 4)))
SUMS = np.array([[8, 4, 2, 0], [0, 0, 0, 0]], np.float32)


def dat(sums=SUMS):
    return struct.pack("<ii", 1, len(NAME)) + NAME + struct.pack("<ii", 5, sums.size) + sums.tobytes()


def read(tmp_path, content):
    (tmp_path / "imatrix").write_bytes(content)
    return ImportanceMatrix.read(tmp_path / "imatrix")


def test_both_forms_give_the_same_and_an_unused_expert_gets_equal_weights(tmp_path):
    tensors = {f"{EXPERTS.name}.in_sum2": SUMS, f"{EXPERTS.name}.counts": np.array([[5], [0]], np.float32)}
    keys = {"general.type": "imatrix", "imatrix.datasets": ["wiki"], "imatrix.chunk_count": 7}
    mainline = ImportanceMatrix.read(write_gguf(tmp_path / "mainline", keys, tensors))
    for matrix in (mainline, read(tmp_path, dat() + struct.pack("<ii4s", 7, 4, b"wiki"))):
        np.testing.assert_allclose(matrix.importance(EXPERTS), [[1, 0.5, 0.25, 1e-9], [1, 1, 1, 1]])
        assert (matrix.chunks, matrix.dataset) == (7, "wiki")


def test_the_trailer_is_optional_and_nothing_else_is(tmp_path):
    assert read(tmp_path, dat()).chunks == 0
    for content in (*(dat()[:size] for size in range(len(dat()))), b"some text", dat() + b"\1"):
        with pytest.raises(RowloomError, match="cut off or no importance matrix"):
            read(tmp_path, content)


@pytest.mark.parametrize(
    "sums, cause", [(SUMS[0], "4 values .* needs 8"), (-SUMS, "negative"), (SUMS + np.nan, "NaN")]
)
def test_refuses_values_that_do_not_fit(tmp_path, sums, cause):
    with pytest.raises(RowloomError, match=cause):
        read(tmp_path, dat(sums)).importance(EXPERTS)


@pytest.mark.parametrize("dataset", ["wiki.txt", "/home/me/wiki.txt", r"C:\Users\me\wiki.txt"])
def test_a_model_does_not_tell_where_its_calibration_text_was(tmp_path, dataset):
    matrix = ImportanceMatrix(tmp_path / "imatrix", {}, dataset=dataset)
    assert matrix.metadata()["quantize.imatrix.dataset"] == "wiki.txt"
