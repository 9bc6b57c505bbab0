"""A derivative's quality.html and quality.tsv, with the worst scans first."""

import csv
from pathlib import Path
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined

from neurofed_common.files import replacing
from neurofed_node.preprocessing import quality
from neurofed_node.preprocessing.recipe import Recipe
from neurofed_node.preprocessing.records import all_records, picture_file

SHEET_FILE, TABLE_FILE = "quality.html", "quality.tsv"


def write_contact_sheet(root: Path, name: str, recipe: Recipe) -> None:
    rows = [(scan, *judged) for scan, record in all_records(root).items() for judged in record.verdicts.items()]
    rows.sort(key=lambda row: (not row[2].failure, row[1] != "T1w", row[2].score or -1))
    with replacing(root / TABLE_FILE) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file, delimiter="\t", lineterminator="\n")
        table.writerow(["participant_id", "session_id", "contrast", "used", "score", *quality.MEASURES, "reason"])
        for scan, contrast, verdict in rows:
            used = "no" if verdict.failure else "yes"
            cells = (
                *scan,
                contrast,
                used,
                verdict.score,
                *map(verdict.measures.get, quality.MEASURES),
                verdict.failure,
            )
            table.writerow(["n/a" if cell is None else cell for cell in cells])

    pages = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    page = pages.get_template("contact_sheet.html").render(
        name=name,
        recipe=recipe,
        rows=rows,
        failures=sum(bool(verdict.failure) for _, _, verdict in rows),
        measures=quality.MEASURES,
        picture=lambda scan, contrast: quote(str(picture_file(Path(), scan, contrast))),
    )
    with replacing(root / SHEET_FILE) as draft:
        draft.write_text(page, encoding="utf-8")
