"""A plan as a site's steward needs to read it."""

from neurofed_common.plan import Plan, parse_plan
from neurofed_common.plan_parts import Connectomes, Range
from neurofed_node.stewardship.approvals import Request
from neurofed_node.stewardship.policy import kinds_of_task


def _conditions(plan: Plan) -> str:
    said = []
    for column, wanted in plan.where.items():
        if isinstance(wanted, Range):
            ends = (
                f"{word} {end:g}"
                for word, end in (("at least", wanted.min), ("at most", wanted.max))
                if end is not None
            )
            said.append(f"{column} is {' and '.join(ends) or 'known'}")
        else:
            said.append(f"{column} is {' or '.join(wanted)}")
    return f"People whose {', and whose '.join(said)}" if said else "Everyone with a scan and a label"


def _what_leaves(plan: Plan, site: str) -> str:
    kinds, figures = (
        kinds_of_task(plan, site),
        "counts of people, and rounded summaries of the labels, age, sex and errors",
    )
    if "train" not in kinds:
        return f"No weights. Only {figures}"
    alone = " A model that is trained on this site alone leaves too." * ("alone" in kinds)
    return f"The trained weights, in each of up to {plan.rounds} rounds; {figures}.{alone}"


def _protection(plan: Plan) -> str:
    privacy = plan.privacy
    said = ["Secure aggregation: the coordinator sees only sums over all the sites"] * privacy.secure_aggregation
    said += [f"Differential privacy of the weights, with ε = {privacy.epsilon} and δ = {privacy.delta:g}"] * bool(
        privacy.epsilon
    )
    return ". ".join(said) or "None added: the coordinator sees this site's own weights and figures"


def in_plain_words(request: Request, site: str) -> dict[str, str]:
    plan, code = parse_plan(request.plan), request.code
    if isinstance(plan.input, Connectomes):
        scans = f"{plan.input.kind} connectomes, in the {plan.input.atlas} atlas"
    else:
        scans = f"{' and '.join(plan.input.modality)} scans"
    model = f"{plan.model}, which is built into NeuroFed"
    if code:
        model = (
            f"{code.entry_point}, a lab's own code, which could read all that the node can. It is installed at "
            f"{', '.join(map(str, code.places))}, with the digest {code.digest}"
        )
    files = [
        f"{'first weights' if name == plan.init else 'the map ' + name} ({digest[:16]})"
        for name, digest in zip(plan.files, request.files, strict=False)
    ]
    said = {
        "Why it waits": request.reason,
        "From": f'{request.researcher}, under the name "{plan.name}"',
        "It learns": f"{', '.join(plan.label)}, from {scans}",
        "On whom": _conditions(plan),
        "With": ", ".join(other for other in plan.sites or () if other != site) or "No other site",
        "Model": model,
        "It brings": "; ".join(files) or "No weights or maps",
        "What leaves": _what_leaves(plan, site),
        "Protection": _protection(plan),
    }
    # All of it came over the wire, and must not be able to redraw the terminal.
    return {heading: "".join(c if c.isprintable() else "?" for c in text) for heading, text in said.items()}
