"""A real node that imports torch only if a plan needs it. Its folder has settings.json, and perhaps an invitation."""

import sys
from pathlib import Path

from neurofed.servers import serve_site
from neurofed_node.settings import SiteSettings, parse_labels


def command(folder, data, labels):
    """Its policy is policy.yaml in the folder, which at first allows everything."""
    folder.mkdir(exist_ok=True)
    (folder / "policy.yaml").write_text("format: 1\n")
    settings = SiteSettings(
        data=data,
        state=folder / "state",
        labels=parse_labels(labels),
        min_subjects=5,
        policy=folder / "policy.yaml",
        split_seed=0,
        lazy_torch=True,
        threads=1,
    )
    (folder / "settings.json").write_text(settings.model_dump_json())
    return [sys.executable, "-m", "support.light_node", folder]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    invitation = str(folder / "invitation") if (folder / "invitation").exists() else None
    serve_site(SiteSettings.model_validate_json((folder / "settings.json").read_text()), invitation)
