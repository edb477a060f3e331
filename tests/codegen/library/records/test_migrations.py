"""Records that earlier versions wrote."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from rowloom.codegen import build
from rowloom.codegen.library.cpu import Cpu
from rowloom.codegen.library.records import store
from rowloom.codegen.library.records.record import ThreadCounts, encode, read_records
from rowloom.runtime import RowloomError
from rowloom.schedules.targets import TARGETS

pytestmark = pytest.mark.usefixtures("home")
EXPORT = Path(__file__).with_name("records_version_1.json")
MATMUL, ATTENTION, THREADS = json.loads(EXPORT.read_bytes())
CPU = Cpu(MATMUL["cpu"]["model"], tuple(MATMUL["cpu"]["features"]), tuple(MATMUL["cpu"]["cache_bytes"]))


def read_changed(folder, format="Q8_0_R8", **settings):
    changes = {"kernel": MATMUL["kernel"] | {"format": format}, "settings": MATMUL["settings"] | settings}
    (folder / "old.json").write_text(json.dumps(MATMUL | changes))
    return read_records(folder / "old.json")[0]


def test_version_1_keeps_what_still_means_something(tmp_path):
    matmul, attention, threads = records = read_records(EXPORT)
    kept = ("tile_tokens", "tile_vectors", "unroll", "panel_columns", "token_block")
    assert matmul.settings.items() >= {name: MATMUL["settings"][name] for name in kept}.items()
    assert (
        not matmul.settings.keys() & {"panel_from", "prefetch_bytes", "layout"}
        and "variant" in matmul.searched
    )
    assert (str(matmul.task), matmul.speeds["prompt"].after) == ("matmul Q8_0_R8 short", 345.3)
    assert attention.settings == ATTENTION["settings"]
    assert threads.tuned == ThreadCounts(prompt=2, generation=1)
    (tmp_path / "new.json").write_bytes(encode(records))
    assert read_records(tmp_path / "new.json") == records


def test_renamed_settings_keep_their_values(tmp_path):
    assert read_changed(tmp_path, "Q6_0_R4", pairs=2).tuned.winograd_steps == 2
    assert read_changed(tmp_path, "Q4_0_R8", rounded=True).settings["requantized"] is True
    assert read_changed(tmp_path, "Q8_0", keep_layout=True).tuned.layout == "Q8_0"


def test_an_outdated_value_gives_way_to_the_default_but_a_damaged_one_is_refused(tmp_path, monkeypatch):
    with pytest.raises(RowloomError, match="unroll cannot be 3"):
        read_changed(tmp_path, unroll=3)
    monkeypatch.setattr("rowloom.schedules.tiles.space.TOKEN_BLOCKS", (512,))
    record = read_changed(tmp_path, token_block=32, tile_tokens=5)
    assert (record.tuned.token_block, record.tuned.tile_tokens) == (512, 5)


def test_a_version_1_export_builds_though_its_target_now_names_a_new_feature(monkeypatch):
    target = TARGETS["avx512bf16"]
    with monkeypatch.context() as patch:
        patch.setitem(TARGETS, target.name, replace(target, features=(*target.features, "new")))
        assert store.records_for(EXPORT)[0].runs(TARGETS[target.name])
    manifest = json.loads((build(formats="Q8_0", tuning=EXPORT) / "manifest.json").read_bytes())
    assert manifest["targets"][target.name]["matmul"]["Q8_0_W16"]["short"]["panel_columns"] == 4096


def test_a_version_1_folder_serves_a_cpu_that_lists_a_new_feature(home, capsys):
    path = home / "data/tuning/0123456789abcdef/avx512bf16-2t-matmul-Q8_0_R8-short.json"
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps(MATMUL))
    cpu = replace(CPU, features=(*CPU.features, "new"))
    (record,) = store.stored_records(cpu)
    assert record.tuned.panel_columns == 4096 and json.loads(path.read_bytes()) == MATMUL

    tuned_again = replace(record, cpu=cpu, settings={"panel_columns": 256})
    store.save(tuned_again)
    assert store.stored_records(cpu) == [tuned_again] and list(home.glob("data/**/*.json")) == [path]
    assert not capsys.readouterr().err
