"""`neurofed check`, for people to read."""

from typing import TYPE_CHECKING, Any

from neurofed.cli.output import print_table
from neurofed_common.phrasing import figure

if TYPE_CHECKING:
    from neurofed.checking import Check, Distribution

_BAR = 30  # characters


def _distribution(label: "Distribution") -> None:
    spread = (
        f", mean {figure(label.mean)}, deviation {figure(label.sd)}, from {label.min:g} to {label.max:g}"
        if label.sd is not None
        else ""
    )
    print(f"\n{label.name}: {label.n} scans{spread}")
    if label.n:
        tallest = max(label.counts.values())
        print_table(*((f"  {name}", str(n), "#" * round(_BAR * n / tallest)) for name, n in label.counts.items()))


def _what_leaves(found: "Check") -> None:
    def size(part: dict[str, Any] | None) -> str:
        return f"{part['people']} people, {part['scans']} scans" if part else "nothing, since they are too few"

    print("\nWhat would leave the site (the split is a trial one, unless --state names a node's):")
    for name, part in (("Training", "train"), ("Validation", "validation"), ("Test", "test")):
        print(f"  {name}: {size(found.leaves.get(part))}")
    for label, column in zip(found.labels, found.leaves["columns"], strict=False):
        told = (
            f"mean {column.get('mean', 0):g}, deviation {column['sd']:g}"
            if "sd" in column
            else column.get("class_scans")
        )
        print(f"  {label.name}: {told or 'nothing, since a group is too small'}")
    print("  How many people were left out at each stage, unless they are few; the preprocessing's fingerprint.")
    print("  In each round, the model's weights, and its rounded errors over a part that is listed above.")
    print("  No image, ID, path or single person's value. docs/architecture.md has the whole list.")


def print_check(found: "Check") -> None:
    print(f"{found.scans} scans of {found.subjects} people would be used, and {len(found.excluded)} skipped.")
    if found.raw:
        print("They are raw. A node preprocesses them once, and leaves out any that fail quality control.")
    else:
        print(f"They are {found.preprocessing}.")
    if not found.decoded:
        print("Each file's header and size were checked. --thorough reads every voxel.")
    for title, people in (("Skipped", found.excluded), ("Kept, with a note", found.notes)):
        if people:
            print(f"\n{title}:")
            print_table(*((f"  {one.subject} {one.session or ''}".rstrip(), one.reason) for one in people))
    for label in found.labels:
        _distribution(label)
    if found.usable:
        _what_leaves(found)
