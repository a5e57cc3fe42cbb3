"""Writes api.md from the docstrings: `python docs/make_api.py`. A test keeps it current."""

import inspect
import re
from pathlib import Path

import fisherjax as fj

HEADING = """# API reference

`python docs/make_api.py` writes this page from the docstrings. `fj` is `import fisherjax as fj`.
[Errors](errors.md) lists the exceptions.
"""
TOPICS = {
    "Models": "Model gaussian from_distribution joint",
    "Information": "scores observed empirical expected",
    "The matrix": "Fisher load",
    "Fits": "fit Fit Derived cluster hac",
    "Tests": "wald_test lr_test score_test information_test ChiSquared",
    "Validity": "check Check linearity Linearity calibrate Calibration bias",
    "Scale": "batch failed stream operator Operator natural_gradient",
}
MODULES = ["support", "design", "geometry", "plot"]
OPERATORS = {"__add__": "F + G", "__mul__": "n * F", "__matmul__": "op @ v"}


def prose(thing):
    """A Google-style docstring as Markdown."""
    if not (text := inspect.getdoc(thing)) or text.startswith(f"{getattr(thing, '__name__', 0)}("):
        raise ValueError(f"{thing} has no docstring.")
    text = re.sub(r"\n {8,}", " ", text)
    text = re.sub(r"(?m)^ {4}(\*?\w+): ", r"- `\1`: ", text)
    text = re.sub(r"(?m)^(Args|Attributes):\n", "", text)
    text = re.sub(r"(?m)^(Raises|Returns):\n", r"\1:\n\n", text)
    return re.sub(r"(?m)^ {4}", "", text)


def signature(f):
    def plain(parameter):
        default = parameter.default
        shown = Name(default.__name__) if inspect.isfunction(default) else default
        return parameter.replace(annotation=parameter.empty, default=shown)

    parameters = inspect.signature(f).parameters.values()
    return str(inspect.Signature([plain(p) for p in parameters if p.name != "self"]))


class Name(str):
    __repr__ = str.__str__


def entry(name, thing):
    is_result = inspect.isclass(thing) and thing not in (fj.Model, fj.Fisher)
    yield f"### {name}"
    if not is_result:
        yield f"`{name}{signature(thing)}`"
    yield prose(thing)
    if not inspect.isclass(thing) or thing in (fj.Model, fj.support.Support):
        return
    for label, member in inspect.getmembers(thing):
        if label in OPERATORS:
            yield f"**`{OPERATORS[label]}`**\n{prose(member)}"
        elif not label.startswith(("_", "tree_")) and isinstance(member, property):
            yield f"**`.{label}`**\n{prose(member)}"
        elif not label.startswith(("_", "tree_")) and callable(member):
            yield f"**`.{label}{signature(member)}`**\n{prose(member)}"


def page():
    parts = [HEADING.rstrip()]
    for topic, names in TOPICS.items():
        parts.append(f"## {topic}")
        parts += [part for name in names.split() for part in entry(f"fj.{name}", getattr(fj, name))]
    for label in MODULES:
        module = getattr(fj, label)
        parts += [f"## fj.{label}", prose(module)]
        for name in module.__all__:
            if callable(thing := getattr(module, name)):
                parts += entry(f"fj.{label}.{name}", thing)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), "utf-8")
