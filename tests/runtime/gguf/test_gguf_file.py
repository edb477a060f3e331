import os
import random
import struct
import tracemalloc

import gguf
import numpy as np
import pytest

from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.file import GgufFile
from tiny_gguf import mutate, write_gguf

MATRIX = np.arange(24, dtype=np.float32).reshape(3, 8)
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"


def refusal(path):
    with pytest.raises(RowloomError) as caught:
        GgufFile.open(path)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("alignment", [8, 32, 128, 4096])
def test_reads_what_the_gguf_package_writes(tmp_path, alignment):
    path = tmp_path / "modèle à lire.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_custom_alignment(alignment)
    writer.add_int64("big", -(1 << 40))
    writer.add_float64("ratio", 0.1)
    writer.add_bool("flag", True)
    writer.add_array("words", ["", "日本"])
    writer.add_array("numbers", [1, -2])
    writer.add_tensor("odd", np.ones(3, np.float16))
    writer.add_tensor("experts", MATRIX.reshape(3, 2, 4))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    with GgufFile.open(path) as file:
        assert file.metadata == {
            "general.architecture": "llama",
            "general.alignment": alignment,
            "big": -(1 << 40),
            "ratio": 0.1,
            "flag": True,
            "words": ["", "日本"],
            "numbers": [1, -2],
        }
        assert [file.metadata_types[key] for key in ("big", "words")] == [(11,), (9, 8)]
        assert list(file.tensors) == ["odd", "experts"]
        tensor = file.tensors["experts"]
    assert (tensor.shape, tensor.matrix().rows, tensor.matrix().cols) == ((4, 2, 3), 6, 4)
    assert not tensor.data.flags.writeable
    tensor.release(5, 50)
    assert tensor.data.tobytes() == MATRIX.tobytes()


def test_sizes_interleaved_types_with_row_headers(tmp_path):
    size = 4 * (4 + 2 * 136)
    file = GgufFile.open(write_gguf(tmp_path / "m.gguf", {}, {"w": (344, (512, 4), bytes(size))}))
    assert (file.tensors["w"].type.name, file.tensors["w"].data.size) == ("IQ4_KS_R4", size)


def test_keeps_strings_that_are_not_utf8(tmp_path):
    file = GgufFile.open(write_gguf(tmp_path / "m.gguf", {"name": b"caf\xe9"}))
    assert file.text("name").encode(errors="surrogateescape") == b"caf\xe9"


def test_getters_check_presence_type_and_range(tmp_path):
    metadata = {"n": 3, "negative": np.int32(-1), "nan": float("nan"), "yes": True, "list": [1]}
    file = GgufFile.open(write_gguf(tmp_path / "m.gguf", metadata))
    assert (file.integer("n"), file.number("n"), file.integer("absent", 0)) == (3, 3.0, 0)
    for getter, key in [
        (file.integer, "absent"),
        (file.integer, "negative"),
        (file.integer, "yes"),
        (file.number, "nan"),
        (file.text, "n"),
        (lambda key: file.array(key, str), "list"),
    ]:
        with pytest.raises(RowloomError, match=key):
            getter(key)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (LFS_POINTER.encode(), "Git LFS pointer"),
        (b"<!DOCTYPE html>", "not a GGUF file"),
        (b"GGUF\3\0", "past the end"),
        (b"GGUF" + struct.pack("<IQQ", 1, 0, 0), "version 1"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 3, 1 << 60, 0), "tensors, over the limit"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 1 << 60), "keys, over the limit"),
        (b"GGUF" + struct.pack("<IQQQcIIQ", 3, 0, 1, 1, b"k", 9, 0, 1 << 40), "'k' declares"),
        (b"GGUF" + struct.pack("<IQQQcIQ", 3, 0, 1, 1, b"k", 8, (1 << 64) - 1), "past the end"),
        (b"GGUF" + struct.pack("<IQQQcIIQ", 3, 0, 1, 1, b"k", 9, 9, 1), "invalid value type"),
    ],
)
def test_names_the_fault_of_a_header(tmp_path, content, cause):
    (tmp_path / "m.gguf").write_bytes(content)
    assert cause in refusal(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [
        ((0, (4, 0), b""), "zero dimension"),
        ((0, (1 << 62, 1 << 62), b""), "past the end"),
        ((0, (1,) * 5, bytes(4)), "dimensions"),
        ((0, (16,), bytes(32)), "overlap"),
        ((8, (33,), bytes(68)), "unfit for Q8_0"),
        ((233, (32, 2, 2), bytes(104)), "unfit for Q6_0_R4"),
    ],
)
def test_names_the_fault_of_a_tensor(tmp_path, tensor, cause):
    message = refusal(write_gguf(tmp_path / "m.gguf", {}, {"bad": tensor, "good": MATRIX}))
    assert cause in message and "'bad'" in message


def test_a_tensor_of_an_unknown_type_is_listed_but_cannot_be_read(tmp_path):
    tensors = {"first": (44, (7, 3), bytes(range(50))), "good": MATRIX, "last": (999, (32,), bytes(32))}
    file = GgufFile.open(write_gguf(tmp_path / "m.gguf", {}, tensors))
    assert [tensor.type.id for tensor in file.tensors.values()] == [44, 0, 999]
    assert bytes(file.tensors["first"].data[:50]) == bytes(range(50))
    assert file.tensors["good"].data.tobytes() == MATRIX.tobytes()
    with pytest.raises(RowloomError, match="unknown type 999"):
        file.tensors["last"].matrix()


def test_refuses_what_is_no_regular_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in refusal(tmp_path / "pipe")
    assert "not a regular file" in refusal(tmp_path)
    assert "no such file" in refusal(tmp_path / "absent.gguf")


@pytest.fixture
def shards(tmp_path):
    def write(number, name, total=2):
        split = {"split.no": np.uint16(number), "split.count": np.uint16(2), "split.tensors.count": total}
        return write_gguf(tmp_path / f"m-0000{number + 1}-of-00002.gguf", split, {name: MATRIX + number})

    return write(0, "a"), write(1, "b"), write


@pytest.mark.parametrize("given", [0, 1])
def test_any_shard_opens_the_whole_model(shards, given):
    file = GgufFile.open(shards[given])
    assert list(file.tensors) == ["a", "b"]
    assert file.tensors["b"].data.tobytes() == (MATRIX + 1).tobytes()


def test_names_the_bad_shard(shards):
    first, second, write = shards
    second.unlink()
    assert f"{second}: this shard is missing" in refusal(first)
    second.write_text(LFS_POINTER)
    assert f"{second}: this is a Git LFS pointer" in refusal(first)
    second.write_bytes(first.read_bytes())
    assert f"{second}: this is not shard 2" in refusal(first)
    write(1, "a")
    assert "'a' appears twice" in refusal(first)
    write(1, "b")
    assert "2 tensors, not 3" in refusal(write(0, "a", total=3))
    assert "name them like" in refusal(first.rename(first.with_name("renamed.gguf")))


@pytest.fixture
def sample(tmp_path):
    metadata = {"general.alignment": 32, "split.count": 0, "words": ["a", "bc"], "scores": [0.5], "s": "text"}
    return write_gguf(tmp_path / "m.gguf", metadata, {"q": (233, (32, 4), bytes(104)), "w": MATRIX})


def test_every_cut_is_refused(sample):
    for length in reversed(range(sample.stat().st_size)):
        os.truncate(sample, length)
        assert str(sample) in refusal(sample)


def test_mutated_headers_are_read_within_bounds_or_refused(sample):
    clean, opened = sample.read_bytes(), 0
    tracemalloc.start()
    try:
        for seed in range(600):
            sample.write_bytes(mutate(clean, len(clean) - 224, random.Random(seed)))
            try:
                tensors = GgufFile.open(sample).tensors.values()
            except RowloomError as error:
                assert "\n" not in str(error), seed
                continue
            opened += 1
            sizes = [(tensor.matrix() if tensor.type.known else tensor).data.size for tensor in tensors]
            assert sum(sizes) <= len(clean), seed
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 0 < opened < 400
    assert peak < 10 << 20
