"""Render the report as one HTML page that contains its scripts, styles and data."""

from __future__ import annotations

import base64
import hashlib
from importlib import resources
from typing import Any

from kendo_tune.report.section import format_value

_MAX_TABLE_ROWS = 300  # longer tables are subsampled on the page
_MAX_NOTES = 5  # shown on the page


def render_page(notes: list[str], poll_interval: float | None, **variables: Any) -> str:
    """Fill `page.html`. With `poll_interval`, the open page follows changes to its file."""
    import jinja2
    from plotly.offline import get_plotlyjs

    if len(notes) > _MAX_NOTES:
        notes = [*notes[-_MAX_NOTES:], f"{len(notes) - _MAX_NOTES} more notes are in Report.notes."]
    scripts = {"plotly": get_plotlyjs(), "views": _read_resource("views.js")}
    if poll_interval:
        scripts["follow"] = _read_resource("follow.js")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True)
    environment.filters["format_value"] = format_value
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment.from_string(_read_resource("page.html")).render(
        notes=notes,
        poll_interval=poll_interval,
        scripts=scripts,
        # The content security policy lets only these scripts run, whatever the user's text holds.
        script_hashes=list(map(_hash_script, scripts.values())),
        max_rows=_MAX_TABLE_ROWS,
        object=object,
        **variables,
    )


def _read_resource(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def _hash_script(script: str) -> str:
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
