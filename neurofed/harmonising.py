"""A model's ComBat, applied to a folder: with a training site's adjustment, or with one estimated from the folder."""

import logging
from collections.abc import Callable, Collection, Mapping

import numpy as np

from neurofed import defaults
from neurofed_common import combat
from neurofed_common.combat import Floats
from neurofed_common.errors import NeuroFedError
from neurofed_common.plan import Plan
from neurofed_common.text import suggest
from neurofed_node.datasets.bids import Scan
from neurofed_node.datasets.dataset import Dataset
from neurofed_node.datasets.labels import LabelTables
from neurofed_node.datasets.selection import read_column
from neurofed_node.settings import LabelSource, SiteSettings

log = logging.getLogger(__name__)


def _covariates(plan: Plan, dataset: Dataset, scans: Collection[Scan]) -> Floats:
    """A label is never read, even where the folder has it."""
    sources = tuple(LabelSource(name=kept.name, column=kept.name) for kept in plan.covariates)
    reader = SiteSettings(data=dataset.root, state=dataset.root, labels=sources, min_subjects=defaults.MIN_SUBJECTS)
    columns = [np.empty((len(scans), 0))]
    for kept in plan.covariates:
        known: Mapping[Scan, float] = {}
        try:
            if kept not in plan.labels:
                known = read_column(LabelTables(dataset.label_root, scans), reader, kept, scans).values
        except NeuroFedError:
            log.warning('ComBat keeps "%s", which cannot be read here, so its mean stands in.', kept.name)
        columns.append(combat.columns(kept, np.array([known.get(scan) for scan in scans], float)))
    return np.hstack(columns)


def adjuster(
    plan: Plan, fitted: Mapping[str, Floats], dataset: Dataset, site: str | None
) -> Callable[[Mapping[Scan, Floats]], Floats]:
    """From each scan's features to the harmonised table. A model that a site made for itself needs no `site`."""
    reference, prefix = combat.Reference.of(fitted), f"{site or ''}/"
    known = sorted(name.removesuffix("/scale") for name in fitted if name.endswith("/scale"))
    if site and site not in known:
        cure = suggest(site, known) + " For a new site, leave" if any(known) else "It is one site's own, so leave"
        raise NeuroFedError(f'The model has no adjustment for a site "{site}". {cure} --site out.')

    def adjust(rows: Mapping[Scan, Floats]) -> Floats:
        features, covariates = np.stack(list(rows.values())).astype(float), _covariates(plan, dataset, rows)
        if prefix + "scale" in fitted:
            adjustment = combat.Adjustment(fitted[prefix + "scale"], fitted[prefix + "offset"])
        elif (people := len({scan.person for scan in rows})) < defaults.MIN_SUBJECTS:
            raise NeuroFedError(
                f"ComBat needs {defaults.MIN_SUBJECTS} or more people to adjust a new site, and {dataset.root} has "
                f"{people}. Add people, or give --site if the scans are from one of: {', '.join(known)}."
            )
        else:
            log.warning(
                "These scans are taken as a new site, and ComBat is estimated from them, so each prediction depends "
                "on the others. Give --site if they are from one of: %s.",
                ", ".join(known),
            )
            adjustment = combat.estimate(features, covariates, reference)
        return adjustment.apply(features, covariates, reference.effects)

    return adjust
