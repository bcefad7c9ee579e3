"""The one call by which the hub's client brings files of a model or a data set into its cache."""

from pathlib import Path
from typing import Any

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
