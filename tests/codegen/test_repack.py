import numpy as np
import pytest

from rowloom.codegen.cli.main import main
from rowloom.codegen.files import stream
from rowloom.codegen.repack import repack
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.file import GgufFile
from rowloom.runtime.gguf.tensor_types import INTERLEAVED_FORM, tensor_type
from tiny_gguf import write_gguf

pytestmark = pytest.mark.usefixtures("shared_kernels")


def random_tensor(name, *shape):
    kind = tensor_type(name)
    return kind.id, shape, np.random.default_rng(0).bytes(kind.row_bytes(shape[0]) * int(np.prod(shape[1:])))


TENSORS = {
    "token_embd.weight": random_tensor("Q4_K", 256, 32),
    "blk.0.attn_norm.weight": random_tensor("F32", 256),
    "blk.0.attn_q.weight": random_tensor("Q4_K", 256, 48),
    "blk.0.attn_k.weight": random_tensor("Q4_0", 32, 13),
    "blk.0.attn_v.weight": random_tensor("F16", 32, 16),
    "blk.0.ffn_gate_inp.weight": random_tensor("BF16", 32, 16),
    "blk.0.ffn_up_exps.weight": random_tensor("Q4_0", 96, 16, 3),
    "blk.0.ffn_down_exps.weight": random_tensor("Q4_0", 32, 4, 8),
}


def changed(source, out):
    before, after = GgufFile.open(source).tensors, GgufFile.open(out).tensors
    return {name: tensor.type.name for name, tensor in after.items() if tensor.type != before[name].type}


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(["repack", *map(str, arguments)])
    return stop.value.code, *capsys.readouterr()


def test_gives_the_bytes_of_ik_in_both_directions(tmp_path, vectors):
    arrays = {base: np.load(vectors / f"{form.name}.npz") for base, form in INTERLEAVED_FORM.items()}
    ours, theirs = (
        write_gguf(
            tmp_path / key, {}, {f"{b}.weight": (kind(b).id, (512, 16), a[key]) for b, a in arrays.items()}
        )
        for key, kind in (("raw_base", tensor_type), ("raw_repacked", INTERLEAVED_FORM.get))
    )
    repack(ours, tmp_path / "repacked")
    repack(theirs, tmp_path / "undone", undo=True)
    assert (tmp_path / "repacked").read_bytes() == theirs.read_bytes()
    assert (tmp_path / "undone").read_bytes() == ours.read_bytes()


@pytest.mark.parametrize("alignment, file_type", [(32, 15), (128, 14)])
def test_undoes_to_the_same_file(tmp_path, monkeypatch, alignment, file_type):
    monkeypatch.setattr(stream, "CHUNK_WEIGHTS", 1)
    metadata = {"general.file_type": file_type, "general.alignment": alignment}
    source, out = write_gguf(tmp_path / "in.gguf", metadata, TENSORS), tmp_path / "out.gguf"
    repack(source, out, threads=3)
    assert changed(source, out) == {"blk.0.attn_q.weight": "Q4_K_R4", "blk.0.ffn_up_exps.weight": "Q4_0_R8"}
    assert GgufFile.open(out).metadata["general.file_type"] == 214
    repack(out, tmp_path / "undone.gguf", undo=True)
    assert (tmp_path / "undone.gguf").read_bytes() == source.read_bytes()


def test_joins_shards_and_overwrites_none(tmp_path):
    parts = [dict(list(TENSORS.items())[:3]), dict(list(TENSORS.items())[3:])]
    shards = [
        write_gguf(tmp_path / f"m-0000{i + 1}-of-00002.gguf", {"split.no": i, "split.count": 2}, part)
        for i, part in enumerate(parts)
    ]
    repack(shards[0], tmp_path / "joined")
    repack(write_gguf(tmp_path / "whole", {}, TENSORS), tmp_path / "expected")
    assert (tmp_path / "joined").read_bytes() == (tmp_path / "expected").read_bytes()
    (tmp_path / "link").hardlink_to(shards[0])
    for out in (*shards, tmp_path / "link"):
        with pytest.raises(RowloomError, match="also the input"):
            repack(shards[0], out, force=True)


def test_a_wrong_repack_writes_nothing(tmp_path, monkeypatch, kernels):
    right = type(kernels).repack

    def wrong(self, tensor, kind):
        result = right(self, tensor, kind)
        result.data[-1] ^= kind.interleave > 1
        return result

    monkeypatch.setattr(type(kernels), "repack", wrong)
    source = write_gguf(tmp_path / "in.gguf", {}, TENSORS)
    with pytest.raises(RowloomError, match="does not undo to its input"):
        repack(source, tmp_path / "out.gguf")
    assert list(tmp_path.iterdir()) == [source]


def test_the_command_says_what_it_does_and_why_not(tmp_path, capsys):
    source, out = write_gguf(tmp_path / "in.gguf", {}, TENSORS), tmp_path / "out.gguf"
    status, table, _ = run(capsys, source, out, "--dry-run")
    assert status == 0 and not out.exists()
    reasons = [
        "one row at a time",
        "not a weight",
        "Q4_K_R4",
        "multiple of 8",
        "lossless",
        "router",
        "Q4_0_R8",
        "of 8",
    ]
    for name, reason, line in zip(TENSORS, reasons, table.splitlines()[1:], strict=False):
        assert line.startswith(name) and reason in line

    status, _, message = run(capsys, source, out, "--pattern", "attn_k,attn_v")
    assert status == 1 and "no tensor" in message and not out.exists()
    assert run(capsys, source, out, "--pattern", "attn_k,exps")[0] == 0
    assert changed(source, out) == {"blk.0.ffn_up_exps.weight": "Q4_0_R8"}


def test_undo_names_the_types_that_mainline_lacks(tmp_path, capsys):
    tensors = {f"{name}.weight": random_tensor(name, 256, 8) for name in ("Q4_0_R8", "Q6_0_R4", "Q8_K_R8")}
    status, _, message = run(capsys, write_gguf(tmp_path / "in", {}, tensors), tmp_path / "out", "--undo")
    assert status == 0 and "lacks Q6_0, Q8_K_R8;" in message
