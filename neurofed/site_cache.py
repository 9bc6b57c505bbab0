"""What `local` keeps of a dataset between runs, in place of a node's state folder."""

from pathlib import Path

from blake3 import blake3
from platformdirs import user_cache_path

from neurofed.defaults import StrPath


def site_cache(data: StrPath, cache: StrPath | None = None) -> Path:
    """Holds `preprocessed` and `reports`."""
    where = Path(data).resolve()
    return (
        Path(cache or user_cache_path("neurofed")).absolute() / f"{where.name[:50]}-{blake3(bytes(where)).hexdigest(4)}"
    )
