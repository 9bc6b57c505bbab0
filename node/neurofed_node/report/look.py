"""Pages that need no network and run no script, and figures fit for print."""

import io
import warnings

import matplotlib as mpl
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from neurofed_common import phrasing

# Okabe and Ito's palette, which readers with colour blindness can tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
INK, GREY, RULE = "#1b2430", "#9aa4b0", "#e6e9ee"
WIDTH = 8.6  # inches

styled = mpl.rc_context(
    {
        "text.parse_math": False,  # a $ in a name is text
        "svg.fonttype": "none",
        "svg.hashsalt": "neurofed",
        "font.size": 9,
        "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
        "axes.titlesize": 10,
        "axes.titlelocation": "left",
        "axes.spines.top": False,
        "axes.spines.right": False,
        "grid.color": RULE,
        "axes.axisbelow": True,
        "legend.frameon": False,
        "figure.constrained_layout.use": True,
    }
)


def svg(figure: Figure) -> str:
    text = io.StringIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, in fonts of its own
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return "<svg" + text.getvalue().partition("<svg")[2]


def render(package: str, template: str, **values: object) -> str:
    """A template beside `package`'s code, which extends page.html."""
    loader = ChoiceLoader([PackageLoader(name, ".") for name in (package, "neurofed_node.report")])
    pages = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    pages.filters |= {name: getattr(phrasing, name) for name in ("figure", "ratio", "chance", "duration", "spans")}
    return pages.get_template(template).render(synthetic_notice=phrasing.SYNTHETIC_NOTICE, **values)
