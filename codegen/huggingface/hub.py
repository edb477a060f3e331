"""Download from the Hugging Face Hub, into its own cache."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.file import SHARD_NAME, shard_names

USUAL_QUANTS = ("Q4_K_M", "Q8_0")
NOT_A_MODEL = re.compile(r"(^|/)(mmproj|imatrix)|(mmproj|[._-]imatrix)\.gguf$", re.IGNORECASE)


@contextmanager
def hub_errors(repository: str) -> Iterator[None]:
    """Turn the client's long reports into one line."""
    try:
        yield
    except errors.GatedRepoError:
        raise RowloomError(f"{repository} is gated; accept its terms, then run `hf auth login`") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise RowloomError(
            f"{repository} is neither a local path nor a Hugging Face repository; "
            "check the name, or run `hf auth login` if it is private"
        ) from None
    except errors.RemoteEntryNotFoundError:
        raise RowloomError(f"{repository} has no such file; check the name on its Files page") from None
    except Exception as error:  # the transport's errors share no base class that the client exports
        origin = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
        cause = str(origin or error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise RowloomError(f"cannot get {repository}: {cause}; check the name and the network") from None


def list_files(repository: str) -> list[str]:
    with hub_errors(repository):
        # list_repo_files would retry for 25 s when there is no network.
        return [file.rfilename for file in huggingface_hub.model_info(repository, timeout=30).siblings or []]


def download_gguf(repository: str, name: str) -> list[Path]:
    """Get a file, or all shards of a split model."""
    shard = SHARD_NAME.fullmatch(name)
    names = shard_names(shard["stem"], int(shard["count"])) if shard else [name]
    with hub_errors(repository):
        return [Path(huggingface_hub.hf_hub_download(repository, name)) for name in names]


def choose_gguf(repository: str, files: list[str], quant: str | None) -> str | None:
    """The file of that quantisation, or of a usual one. None if the repository has no GGUF model."""
    models = [name for name in files if name.endswith(".gguf") and not _is_later_shard(name)]
    if len(models) > 1:
        models = [name for name in models if not NOT_A_MODEL.search(name)]
    if not models or (quant is None and len(models) == 1):
        return models[0] if models else None
    for wanted in [quant] if quant else USUAL_QUANTS:
        pattern = re.compile(rf"(?<![a-z0-9]){re.escape(wanted)}(?![a-z0-9_])", re.IGNORECASE)
        if matches := [name for name in models if pattern.search(name)]:
            return min(matches, key=len)
    raise RowloomError(
        f"{repository} has no {quant or ' or '.join(USUAL_QUANTS)} file; "
        f"give {repository}:FILE with one of {', '.join(models)}"
    )


def _is_later_shard(name: str) -> bool:
    shard = SHARD_NAME.fullmatch(name)
    return shard is not None and int(shard["number"]) > 1
