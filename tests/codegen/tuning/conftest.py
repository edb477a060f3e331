import pytest

from rowloom.codegen.system.home import cache_dir


@pytest.fixture(autouse=True)
def home(native_build, tmp_path, monkeypatch):
    """No records, and the usual cache of kernels."""
    (tmp_path / "home").mkdir()
    (tmp_path / "home" / "cache").symlink_to(cache_dir())
    monkeypatch.setenv("ROWLOOM_HOME", str(tmp_path / "home"))
    return tmp_path / "home"
