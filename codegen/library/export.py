"""Copying a build from the cache to a folder of the user's."""

import errno
import json
import shutil
import tempfile
from pathlib import Path

from rowloom.codegen.system.cache import files_of
from rowloom.runtime.errors import RowloomError

MANIFEST = "manifest.json"


def export_build(build: Path, out: Path) -> None:
    """Replace the build in `out`, if any. Files that no build wrote stay."""
    if out.samefile(build):
        return
    names = sorted(files_of(build), key=lambda name: name == MANIFEST)
    stale = _earlier_files(out).difference(names)
    try:
        with tempfile.TemporaryDirectory(dir=out, prefix=".") as scratch:
            # All is copied first, so that a full disk leaves the earlier build whole.
            copies = [shutil.copy(build / name, Path(scratch, str(i))) for i, name in enumerate(names)]
            for name in stale:
                (out / name).unlink(missing_ok=True)
            for name, copy in zip(names, copies, strict=True):
                (out / name).parent.mkdir(exist_ok=True)
                Path(copy).replace(out / name)  # a running program keeps the library that it has mapped
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise RowloomError(f"the disk of {out} is full; make room, or choose another --out") from error
        raise
    for folder in {(out / name).parent for name in stale}:
        if not any(folder.iterdir()):
            folder.rmdir()


def _earlier_files(out: Path) -> set[str]:
    """Those that the folder's manifest lists. Where it has no list, those that builds have always written."""
    try:
        manifest = json.loads((out / MANIFEST).read_bytes())
        targets = [target.replace("-", "_") for target in manifest["targets"]]
        listed = set(manifest.get("files", ()))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        targets, listed = [], set()
    listings = [f"kernels/*_{target}{suffix}" for target in targets for suffix in (".tir", ".ll", ".s")]
    libraries = [f"librowloom{end}" for end in (".so", ".dylib", ".a", "-llama.so", "-ik.so")]
    # Only what lies in the folder is ever removed, whatever its manifest says.
    present = [path.relative_to(out) for pattern in ("*", "kernels/*") for path in out.glob(pattern)]
    if listed:
        return listed.intersection(map(str, present))
    return {str(path) for path in present if str(path) in libraries or any(map(path.match, listings))}
