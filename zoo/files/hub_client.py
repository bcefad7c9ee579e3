"""The one call by which the hub's client brings files of a model or a data set into its cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from zoo.base.errors import ZooError

_QUIET_SECONDS = 1.0  # before a progress bar shows, so that what is in the cache has none


def snapshot(
    repository: str,
    revision: str | None,
    patterns: list[str],
    cached_only: bool = False,
    kind: str = "model",
) -> Path:
    """The folder of that revision, which is named for its commit."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class LateBar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": _QUIET_SECONDS, "leave": False})

        def refresh(self, *arguments: Any, **options: Any) -> None:
            if self.format_dict["elapsed"] >= _QUIET_SECONDS:
                super().refresh(*arguments, **options)

    return Path(
        snapshot_download(
            repository,
            repo_type=kind,
            revision=revision,
            allow_patterns=patterns,
            local_files_only=cached_only,
            tqdm_class=LateBar,
        )
    )


@contextmanager
def explained(name: str, revision: str | None, remedy: str, kind: str = "model") -> Iterator[None]:
    """Says what to do about the client's errors. `remedy` is how to do without the hub."""
    from huggingface_hub import errors

    title, place = ("model", name) if kind == "model" else ("data set", f"datasets/{name}")
    try:
        yield
    except errors.GatedRepoError as error:
        others = " The aliases in `zoo list` need no account." if kind == "model" else ""
        raise ZooError(
            f"{name} is gated. Accept its terms at https://huggingface.co/{place}, then run "
            f"`hf auth login` or set HF_TOKEN.{others}"
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ZooError(
            f"{name} does not exist here, and is no {title} on the hub. Check the spelling; for a "
            "private one, run `hf auth login` or set HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise ZooError(
            f"{name} has no revision {revision or 'main'}. After an @, give one of its branches, "
            "tags or commits."
        ) from error
    except ZooError:
        raise
    except Exception as error:  # The client passes on the errors of whichever library it uses.
        is_partial = isinstance(error, errors.IncompleteSnapshotError)
        cause = str(error if is_partial else error.__cause__ or error).strip().partition("\n")[0]
        raise ZooError(
            f"{name} does not exist here, and cannot be downloaded ({cause[:300].rstrip('.')}). "
            f"Check the name, the network and the free space, and try again; or {remedy}."
        ) from error
