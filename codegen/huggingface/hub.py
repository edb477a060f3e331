"""Download from the Hugging Face Hub, into its own cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.file import SHARD_NAME, shard_names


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
