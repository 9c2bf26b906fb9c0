"""Write reference.md from the docstrings."""

import inspect
import re
from functools import cached_property
from pathlib import Path

import mlefit as ml
from mlefit import results


def format_signature(function):
    parameters = inspect.signature(function).parameters.values()
    unannotated = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(unannotated))


def convert_to_markdown(docstring):
    """Return a NumPy-style `docstring` as Markdown."""
    text, *sections = re.split(r"\n\n(\w+)\n-+\n", docstring)
    for title, body in zip(sections[::2], sections[1::2]):
        if title == "Examples":
            text += f"\n\n```pycon\n{body}\n```"
        else:
            prefix = "Returns " if title == "Returns" else ""
            entries = re.findall(r"(?m)^(\S.*)\n((?: +.*\n?)+)", body)
            text += "\n" + "".join(
                f"\n- {prefix}`{term}`: {' '.join(description.split())}"
                for term, description in entries
            )
    return text


def render_entry(name, item, heading_level):
    heading = name + (format_signature(item) if inspect.isfunction(item) else "")
    return f"{'#' * heading_level} `{name}`\n\n" + (
        f"`{heading}`\n\n" * (heading != name) + convert_to_markdown(inspect.getdoc(item))
    )


def render_class(cls, include_inherited):
    """Return the Markdown blocks for `cls`: its docstring, its properties and its methods."""
    names = [n for n in (dir(cls) if include_inherited else vars(cls)) if not n.startswith("_")]
    members = {n: getattr(cls, n) for n in sorted(names) if getattr(cls, n).__doc__}
    properties = {n: m for n, m in members.items() if isinstance(m, property | cached_property)}
    rows = "".join(f"\n| `{n}` | {inspect.getdoc(m)} |" for n, m in properties.items())
    return [
        render_entry(cls.__name__, cls, 2),
        *[f"| Attribute | Meaning |\n| --- | --- |{rows}"] * bool(rows),
        *(
            render_entry(f"{cls.__name__}.{n}", m, 3)
            for n, m in members.items()
            if n not in properties
        ),
    ]


def render_distribution(name, module):
    functions = {name: getattr(module, name) for name in module.__all__}
    rows = (f"\n| `{n}{format_signature(f)}` | {inspect.getdoc(f)} |" for n, f in functions.items())
    return f"{render_entry(name, module, 3)}\n\n| Function | Result |\n| --- | --- |{''.join(rows)}"


def render_page():
    parts = ["# Reference\n\n`python docs/make_reference.py` writes this page from the docstrings."]
    functions = [name for name in ml.__all__ if inspect.isfunction(getattr(ml, name))]
    parts += [
        "## Functions",
        *(render_entry(f"ml.{name}", getattr(ml, name), 3) for name in functions),
    ]
    for name in ("Fit", "Fits", "Bootstrap", "Derived", "HypothesisTest"):
        parts += render_class(getattr(results, name), include_inherited=name == "Fit")
    parts.append(render_entry("ml.plot", ml.plot, 2))
    parts += [
        render_entry(f"ml.plot.{name}", getattr(ml.plot, name), 3) for name in ml.plot.__all__
    ]
    parts.append(render_entry("ml.stats", ml.stats, 2))
    for name in ml.stats.__all__:
        parts.append(render_distribution(f"ml.stats.{name}", getattr(ml.stats, name)))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(render_page())
