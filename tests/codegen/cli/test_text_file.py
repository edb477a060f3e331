import pytest

from rowloom.codegen.cli.text_file import read_text
from rowloom.runtime.errors import RowloomError

TEXT = "Привет, 日本語\nنص 🦙\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_bom_and_line_ends_change_nothing(tmp_path, encoding, newline):
    path = tmp_path / "ma requête.txt"
    path.write_text(TEXT, encoding, newline=newline)
    assert read_text(path) == TEXT


@pytest.mark.parametrize("content", [TEXT.encode("utf-16"), "Hi".encode("utf-16-le"), "é".encode("cp1252")])
def test_another_encoding_is_named(tmp_path, content):
    (tmp_path / "prompt").write_bytes(content)
    with pytest.raises(RowloomError, match="prompt is not UTF-8"):
        read_text(tmp_path / "prompt")
