"""Records: how builds and runs use them, how they travel, and what happens to bad ones."""

import json
import random
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

from remote_weights import assert_product
from rowloom.codegen import build
from rowloom.codegen.cli.main import main
from rowloom.codegen.library.cpu import linux_cpu, this_cpu
from rowloom.codegen.library.records import store
from rowloom.codegen.library.records.record import read_records
from rowloom.codegen.loading import load_model
from rowloom.runtime import Kernels, Model, RowloomError, Tensor
from rowloom.runtime.gguf.tensor_types import tensor_type
from rowloom.runtime.native.cores import default_threads
from rowloom.schedules.formats import FORMATS
from rowloom.schedules.formats.random_weights import random_weights
from rowloom.schedules.targets import TARGETS
from tiny_models import TOKENS, write_model
from tuning_records import NATIVE, record

pytestmark = pytest.mark.usefixtures("home")
TUNED = {"panel_columns": 256, "token_block": 64}
LAYOUT = f"Q8_0_W{NATIVE.memory_rows}"
BOARD = {"model": "A board", "features": ["dotprod"], "cache_bytes": [65536, 262144, 0]}


def put(content, name="record.json"):
    path = store.folder_of(this_cpu()) / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return path


def built(target=NATIVE.name, **options):
    return json.loads((build(target, "Q8_0", **options) / "manifest.json").read_bytes())["targets"][target]


def test_builds_use_records_unasked_for_their_shape_class_only():
    default = built()
    put(record(settings=TUNED))
    tuned = built()
    assert (default["tuned"], tuned["tuned"], built(tuning=False)["tuned"]) == (
        [],
        ["Q8_0_R8 short", f"{LAYOUT} short"],
        [],
    )
    assert tuned["matmul"]["Q8_0_R8"] == default["matmul"]["Q8_0_R8"] | {
        "short": default["matmul"]["Q8_0_R8"]["short"] | TUNED
    }


@pytest.mark.parametrize("chosen", ["Q8_0", "Q8_0_R8", "Q8_0_W8", "Q8_0_W16"])
def test_the_library_follows_each_shape_class(chosen):
    put(record("Q8_0", "long", settings={"layout": chosen}), "layout.json")
    put(record(settings=TUNED))
    kernels, generator = Kernels.load(build("native", "Q8_0")), np.random.default_rng(0)
    for cols, layout in ((2016, LAYOUT), (2048, chosen)):
        w = Tensor(random_weights(FORMATS["Q8_0"], 32, cols, generator), "Q8_0", 32, cols)
        assert kernels.fastest_layout(w).name == layout
        x = generator.standard_normal((150, cols), np.float32)
        for name, tokens in (("Q8_0_R8", x), (layout, x), (layout, x[:5])):
            y = kernels.matmul(kernels.repack(w, name), tokens, 2)
            assert_product(y, tokens, kernels.dequantize(w), "Q8_0")


def test_a_layout_in_memory_takes_its_twins_panels_until_it_has_its_own():
    default = built()["matmul"][LAYOUT]["short"]
    put(record(settings=TUNED | {"prefetch_bytes": 1024}))
    assert built()["matmul"][LAYOUT]["short"] == default | TUNED
    put(record(LAYOUT, settings={"token_block": 32}), "own.json")
    assert built()["matmul"][LAYOUT]["short"]["token_block"] == 32


def test_the_nearest_thread_count_serves():
    for threads, block in ((1, 32), (16, 64)):
        put(record(settings={"token_block": block}, threads=threads), f"{threads}.json")
    assert [built(threads=n)["matmul"]["Q8_0_R8"]["short"]["token_block"] for n in (2, 12)] == [32, 64]


def test_a_model_takes_its_tuned_thread_counts_unless_told(tmp_path):
    path, counts = write_model(tmp_path / "model.gguf"), {"generation": 1, "prompt": default_threads() + 1}
    with load_model(path) as model:
        wanted = model.logits(TOKENS)
    task = {"kind": "threads", "format": "F32_W16", "shape_class": "128"}
    put(record(task=task) | {"settings": counts})
    with load_model(path) as model, load_model(path, threads=3) as told:
        assert (model.threads, model.prompt_threads) == (1, counts["prompt"])
        assert (told.threads, told.prompt_threads) == (3, 3)
        assert np.array_equal(model.logits(TOKENS), wanted)


BAD = {
    "truncated": json.dumps(record()).encode()[:-20],
    "it is empty": [],
    "recursion|nest": b"[" * 100_000,
    "another CPU": record(cpu=asdict(this_cpu()) | {"model": "Another"}),
    "schedule version 0": record(format_version=1, schedule_version=0),
    "format has version 99": record(format_version=99, settings={"new": 1}),
    "tile_vectors cannot be 5": record(settings={"tile_vectors": 5}),
    "tile_tokens cannot be True": record(settings={"tile_tokens": True}),
    "requantized cannot be True": record(settings={"requantized": True}),  # it would break the accuracy rule
    "layout cannot be 'Q4_0_W8'": record(settings={"layout": "Q4_0_W8"}),
    "unroll cannot be '1}": record(settings={"unroll": "1}; evil(); {"}),
    "'extra' is unknown": record(settings={"extra": 1}),
    "no task": record(task={"kind": "matmul", "format": "../../x", "shape_class": "long"}),
    "no target": record(target=NATIVE) | {"target": "../x"},
    "out of range": record(threads=0),
}


@pytest.mark.parametrize("reason", BAD)
def test_a_bad_record_is_set_aside_in_one_line_and_the_build_goes_on(reason, home, capsys):
    built()
    path = put(BAD[reason])
    content, _ = path.read_bytes(), capsys.readouterr()
    assert built()["tuned"] == built()["tuned"] == []
    (line,) = capsys.readouterr().err.splitlines()
    assert any(part in line for part in reason.split("|")) and "set aside" in line
    assert [kept.read_bytes() for kept in home.glob("data/tuning/set-aside/*")] == [content]


def test_mutated_records_are_refused_or_valid(tmp_path):
    whole, generator, path, refused = json.dumps(record()).encode(), random.Random(0), tmp_path / "r.json", 0
    for _ in range(500):
        data = bytearray(whole)
        data[generator.randrange(len(data))] = generator.choice(b'0179-."{[,\\\xff')
        path.write_bytes(data)
        try:
            assert asdict(read_records(path)[0].tuned).keys() == record()["settings"].keys()
        except RowloomError as error:
            refused += "\n" not in str(error)
    assert refused > 300


def test_export_and_import_move_records_whole(codegen, home, tmp_path):
    speeds = {"prompt": {"before": 100, "after": 125}}
    stored, file = put(record(settings=TUNED, speeds=speeds)), tmp_path / "fleet é.json"
    table = codegen("tune", "--show")
    assert "100.0 -> 125.0 (+25%)" in table and "panel_columns=256, token_block=64" in table
    assert codegen("tune", "--export", file) == table
    assert "exists" in codegen("tune", "--export", file, status=1)
    stored.unlink()
    assert codegen("tune", "--show") == ""
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))  # as Notepad saves it
    assert codegen("tune", "--import", file) == table
    assert "Tuned:          matmul Q8_0_R8 short\n" in codegen("info")


def test_an_import_with_one_bad_record_takes_none(codegen, tmp_path):
    (tmp_path / "some.json").write_text(json.dumps([record(), record(settings={"unroll": 3})]))
    assert "unroll cannot be 3" in codegen("tune", "--import", tmp_path / "some.json", status=1)
    assert store.stored_records(this_cpu()) == []


def test_another_machines_records_serve_only_its_builds(codegen, tmp_path, capsys):
    file = tmp_path / "board.json"
    file.write_text(
        json.dumps([record(target=TARGETS["neon"], settings=TUNED, cpu=BOARD, platform="linux-arm64")])
    )
    codegen("tune", "--import", file)
    assert built()["tuned"] == []
    folder = Path(codegen("build", "--tuning", file, "--formats", "Q8_0").strip())
    assert json.loads((folder / "manifest.json").read_bytes())["targets"]["neon"]["tuned"] == [
        "Q8_0_R8 short",
        "Q8_0_W8 short",
    ]
    assert "give --target neon" in codegen("build", "--tuning", file, "--target", "generic", status=1)


def test_a_setting_that_a_record_lacks_has_its_default():
    default = built()["matmul"]["Q8_0_R8"]["short"]
    put(record() | {"settings": {"token_block": 64}})
    assert built()["matmul"]["Q8_0_R8"]["short"] == default | {"token_block": 64}


def test_an_import_says_how_another_cpu_differs(tmp_path, capsys):
    first, second, third = this_cpu().cache_bytes
    cpu = asdict(this_cpu()) | {"cache_bytes": [first, second, 3 << 10]}
    (tmp_path / "other.json").write_text(json.dumps(record(cpu=cpu)))
    with pytest.raises(SystemExit):
        main(["tune", "--import", str(tmp_path / "other.json")])
    assert f"(an L3 cache of 3 KiB, not {third >> 10:,} KiB)" in capsys.readouterr().err


def test_an_arm_board_is_described():
    files = {"/proc/cpuinfo": "Features\t: fp asimddp\nCPU part\t: 0xd0b\n\nFeatures: i8mm"}
    files |= {
        f"/sys/devices/system/cpu/cpu0/cache/index1/{name}": text
        for name, text in (("type", "Unified\n"), ("level", "2\n"), ("size", "512K\n"))
    }
    cpu = linux_cpu(lambda path: files.get(path, ""))
    assert (cpu.features, cpu.cache_bytes) == (("dotprod",), (0, 512 << 10, 0))
    assert "0xd0b" in cpu.model and cpu.runs(TARGETS["neon"]) and not cpu.runs(TARGETS["neon-i8mm"])


def test_a_board_without_dot_products_gets_its_own_architecture(tmp_path):
    board = record("F32_W16", target=TARGETS["generic"], cpu=BOARD | {"features": []}, platform="linux-arm64")
    (tmp_path / "board.json").write_text(json.dumps(board))
    manifest = json.loads(
        (build(formats="F32", tuning=tmp_path / "board.json") / "manifest.json").read_bytes()
    )
    assert (manifest["platform"], list(manifest["targets"])) == ("linux-arm64", ["generic"])


def test_an_import_keeps_the_record_that_it_replaces(codegen, home, tmp_path):
    (tmp_path / "new.json").write_text(json.dumps(record(settings=TUNED)))
    old = put(record(), read_records(tmp_path / "new.json")[0].file_name).read_bytes()
    for _ in range(2):
        assert "token_block=64" in codegen("tune", "--import", tmp_path / "new.json")
    assert [kept.read_bytes() for kept in home.glob("data/tuning/set-aside/*")] == [old]


def test_three_formats_whose_tiles_share_no_block_of_tokens(tmp_path):
    tensors, tokens = {}, TOKENS * 14
    for name, format, rows in (("q", "Q8_0_R8", 128), ("k", "Q6_0_R4", 64), ("v", "Q5_0_R4", 64)):
        data = random_weights(FORMATS[format], rows, 128, np.random.default_rng(0))
        tensors[f"blk.0.attn_{name}.weight"] = (tensor_type(format).id, (128, rows), data.tobytes())
    path = write_model(tmp_path / "model.gguf", changes={"context_length": 1024}, tensors=tensors)

    def logits():
        kernels = Kernels.load(build("native", "Q8_0_R8,Q6_0_R4,Q5_0_R4,F32"))
        with Model.load(path, kernels, 2, batch=1024) as model:
            return model.logits(tokens)

    wanted = logits()
    for format, height in (("Q8_0_R8", 7), ("Q6_0_R4", 11), ("Q5_0_R4", 9)):
        put(record(format, settings={"tile_tokens": height}), f"{format}.json")
    assert np.abs(logits() - wanted).max() < 0.02 * np.abs(wanted).max()
