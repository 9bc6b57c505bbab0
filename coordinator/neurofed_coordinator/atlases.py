"""Before round 1: whether every site's atlas is the plan's or has a map, and which regions the model takes."""

from collections.abc import Mapping, Sequence

from neurofed_common.errors import NeuroFedError
from neurofed_common.regions import MapNotes, RegionError, align, codes, is_unlabelled, preference
from neurofed_common.v1.task_pb2 import Atlas


def _used(site: str, atlases: Sequence[Atlas], target: str, maps: Sequence[MapNotes]) -> Atlas:
    by_name = {atlas.name.casefold(): atlas for atlas in atlases}
    if usable := [by_name[name] for name in preference(target, maps) if name in by_name]:
        return usable[0]
    source = atlases[0].name
    raise NeuroFedError(
        f'Site "{site}" has connectomes in {", ".join(atlas.name for atlas in atlases)}, and the plan has no map from '
        f"{source} to {target}. Add one to `input.maps`: "
        f"`neurofed atlas fit --source {source} --target {target}` makes it."
    )


def agree_on_regions(
    target: str, maps: Sequence[MapNotes], earlier: Sequence[int], surveys: Mapping[str, Sequence[Atlas]]
) -> Sequence[int]:
    """Those of the weights that the run starts from, or else the first map's, or else the fullest list at any site."""
    used = {site: _used(site, atlases, target, maps) for site, atlases in sorted(surveys.items())}
    if earlier or maps:
        regions = earlier or codes(maps[0].target_regions)
    else:
        regions = max(
            (atlas.regions for atlas in used.values()), key=lambda found: (len(found), not is_unlabelled(found))
        )
    orders = {tuple(atlas.regions) for atlas in used.values() if len(atlas.regions) == len(regions)}
    if not (earlier or maps) and len(orders) > 2 and any(map(is_unlabelled, orders)):
        raise NeuroFedError(
            f"The sites order the regions of {target} differently, and one has no labels. Give its files a header."
        )
    sources = {notes.source.casefold(): codes(notes.source_regions) for notes in maps}
    for site, atlas in used.items():
        try:
            align(atlas.regions, sources.get(atlas.name.casefold(), regions))
        except RegionError as error:
            whose = "the plan's maps" if maps else "the other sites"
            raise NeuroFedError(
                f'The {atlas.name} atlas at site "{site}" is not that of {whose}: '
                f"{error}. Give its files a header of region labels, or give it a name and a map of its own."
            ) from None
    return regions


def scan_worth(target: str, maps: Sequence[MapNotes], surveys: Mapping[str, Sequence[Atlas]]) -> dict[str, int]:
    """In percent: the share of what is individual in a connectome that survives the site's map, if that is known."""
    shares = {notes.source.casefold(): max(0, notes.quality.individual_r) ** 2 for notes in maps if notes.quality}
    used = {site: _used(site, atlases, target, maps).name.casefold() for site, atlases in surveys.items()}
    return {site: max(1, round(100 * min(1, shares.get(atlas, 1)))) for site, atlas in used.items()}
