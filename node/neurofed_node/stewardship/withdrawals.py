"""People who have withdrawn. The node never reads their files again, and keeps no copy of them."""

import re
from collections.abc import Collection
from pathlib import Path

from pydantic import BaseModel

from neurofed_common.errors import require_format
from neurofed_common.files import replacing, write_private
from neurofed_node.settings import SiteSettings

FORMAT = 1
_LIST_FILE = "withdrawn.json"
LEFT_FILE = "left"  # in the folder of a run that the site has had to leave


class _List(BaseModel):
    format: int = FORMAT
    people: set[str] = set()


def withdrawn(state: Path) -> set[str]:
    path = state / _LIST_FILE
    listed = _List.model_validate_json(path.read_bytes()) if path.exists() else _List()
    require_format(path, listed.format, FORMAT)
    return listed.people


def add(state: Path, people: Collection[str]) -> None:
    write_private(state / _LIST_FILE, _List(people={*withdrawn(state), *people}).model_dump_json().encode())


def erase_from_run(folder: Path, people: Collection[str]) -> bool:
    """Whether the site must leave this run. Its figures with and without one person would show that person's."""
    from neurofed_node.datasets.cohort import Cohort

    if (path := folder / "cohort.json").exists():
        cohort = Cohort.model_validate_json(path.read_bytes())
        if any(example.person in people for example in cohort.examples):
            write_private(folder / LEFT_FILE, b"")
        elif len(others := [one for one in cohort.excluded if one.subject not in people]) < len(cohort.excluded):
            cohort.model_copy(update={"excluded": others}).save(path)
    if has_left := (folder / LEFT_FILE).exists():
        for file in folder.rglob("*"):
            if file.is_file() and file.name != LEFT_FILE:
                file.unlink(missing_ok=True)
    return has_left


def _erase_from_report(folder: Path, people: Collection[str]) -> bool:
    """The table loses their rows. The page and its figures cannot be drawn again, so they go."""
    naming = re.compile(rf"(?<![\w-])({'|'.join(map(re.escape, people))})(?![^\W_]|-)")
    table, page = folder / "predictions.tsv", folder / "report.html"
    if not any(file.exists() and naming.search(file.read_text(encoding="utf-8")) for file in (table, page)):
        return False
    for file in (page, *folder.glob("*.svg")):
        file.unlink(missing_ok=True)
    if table.exists():
        rows = table.read_text(encoding="utf-8").splitlines(keepends=True)
        with replacing(table) as draft:
            draft.write_text("".join(row for row in rows if not naming.match(row)), encoding="utf-8")
    return True


def erase(site: SiteSettings, people: Collection[str]) -> list[str]:
    """Delete all that the node holds of these people. Returns the runs whose site report went with them."""
    from neurofed_node.datasets import splits
    from neurofed_node.inputs.cache import TensorCache
    from neurofed_node.preprocessing.derivative import forget_people

    for folder in site.state.glob("runs/*"):
        erase_from_run(folder, people)
    TensorCache(site.state / "volumes").forget(people)
    for folder in site.store.glob("*mm-*"):
        forget_people(folder, people)
    splits.forget(site.state / "splits.json", people)
    return [folder.name for folder in sorted(site.state.glob("reports/*")) if _erase_from_report(folder, people)]
