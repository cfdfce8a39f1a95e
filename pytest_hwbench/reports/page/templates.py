"""Rendering a template into one file that needs no network."""

import base64
import hashlib
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from pytest_hwbench.reports import wording


def render(template: str, scripts: dict[str, str], **values: Any) -> str:
    """The page's content security policy lets only `scripts` run. `values` reach every macro."""
    environment = Environment(
        loader=PackageLoader(__package__, "assets"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: wording.printable(value) if type(value) is str else value,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.globals.update(
        values,
        wording=wording,
        style=Markup(asset("page.css")),
        scripts={name: Markup(text) for name, text in scripts.items()},
        script_hashes=" ".join(map(_hash, scripts.values())) or "'none'",
    )
    return environment.get_template(template).render()


def asset(name: str) -> str:
    return files(__package__).joinpath("assets", name).read_text(encoding="utf-8")


def _hash(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
