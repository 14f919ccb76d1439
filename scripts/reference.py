"""Build docs/api.md from the signatures and docstrings of the public names.

python -m scripts.reference
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import pyro_bnn as bnn
from pyro_bnn.inference.fit import Progress
from pyro_bnn.posterior.diagnostics import Diagnostics
from pyro_bnn.posterior.sensitivity import Sensitivity

PAGE = Path(__file__).parent.parent / "docs" / "api.md"
RETURNED = [Diagnostics, Progress, Sensitivity]
"""Users read these, but never make or import them."""
HEAD = """# API reference

Every public name, after `import pyro_bnn as bnn`. Where a call takes `seed`, None takes one from \
torch's generator. Where it takes `progress`, None shows a bar only in a terminal or notebook.

`make reference` builds this page from the docstrings, so edit those."""


def sections() -> dict[str, tuple[str, dict[str, Any]]]:
    """For each heading, its introduction and its entries by name."""
    public = {f"bnn.{name}": getattr(bnn, name) for name in bnn.__all__}
    found = {"`bnn`": ("", {n: each for n, each in public.items() if not inspect.ismodule(each)})}
    for prefix, module in public.items():
        if inspect.ismodule(module):
            entries = {f"{prefix}.{name}": getattr(module, name) for name in module.__all__}
            found[f"`{prefix}`"] = markdown(module.__doc__), entries
    return found | {"Returned objects": ("", {each.__name__: each for each in RETURNED})}


def build() -> str:
    found = sections()
    public = [each for _, entries in found.values() for each in entries.values()]
    index = ["| in | names |", "| --- | --- |"]
    parts = []
    for heading, (introduction, entries) in found.items():
        links = [f"[`{name.split('.')[-1]}`](#{anchor(name)})" for name in entries]
        index.append(f"| {heading} | {', '.join(links)} |")
        parts += [f"## {heading}", introduction]
        for name, each in entries.items():
            parts += [f"### `{name}`", *entry(name, each, public)]
    return "\n\n".join(filter(None, [HEAD, "\n".join(index), *parts])) + "\n"


def anchor(name: str) -> str:
    return name.replace(".", "").lower()


def entry(name: str, thing: Any, public: list[Any]) -> Iterator[str]:
    if isinstance(thing, dict):
        yield f"A dict with the keys {', '.join(f'`{key}`' for key in thing)}."
        return
    yield f"`{name.split('.')[-1]}{signature(thing)}`"
    yield markdown(thing.__doc__)
    if inspect.isclass(thing):
        bases = [base for base in thing.__mro__[1:] if base in public]
        if bases:
            yield f"It has the members of `{bases[0].__name__}`."
        for member, (call, doc) in members(thing).items():
            if not any(hasattr(base, member) for base in bases):
                yield f"#### `{thing.__name__}.{member}{call}`"
                yield markdown(doc)


def members(cls: type) -> dict[str, tuple[str, str | None]]:
    """The signature and docstring of each public member that this package gives to the class."""
    found: dict[str, tuple[str, str | None]] = {}
    for base in reversed(cls.__mro__):
        if not base.__module__.startswith(bnn.__name__):
            continue
        for name, value in vars(base).items():
            if isinstance(value, property | cached_property):
                found[name] = "", inspect.getdoc(value)
            elif inspect.isfunction(value) or isinstance(value, classmethod | staticmethod):
                method = getattr(base, name)
                inherited = found.get(name, ("", None))[1]
                found[name] = signature(method), method.__doc__ or inherited
        found |= {name: ("", doc) for name, doc in attributes(base)}
    return {name: each for name, each in found.items() if not name.startswith("_")}


def attributes(cls: type) -> Iterator[tuple[str, str]]:
    """Those whose assignment is followed by a docstring, which only the source holds."""
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(cls)))):
        if isinstance(node, ast.ClassDef) or getattr(node, "name", None) == "__init__":
            for line, after in pairwise(node.body):
                match line, after:
                    case (
                        ast.AnnAssign(target=target) | ast.Assign(targets=[target]),
                        ast.Expr(ast.Constant(str(doc))),
                    ):
                        yield ast.unparse(target).removeprefix("self."), doc


def signature(function: Any) -> str:
    whole = inspect.signature(function)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in whole.parameters.values()
        if parameter.name != "self"
    ]
    text = str(inspect.Signature(parameters))
    if inspect.isclass(function) or whole.return_annotation in (whole.empty, None, Any):
        return text
    returns = inspect.formatannotation(whole.return_annotation).replace("'", "")
    return text + " -> " + re.sub(r"\w+\.(?=\w)", "", returns)


def markdown(docstring: str | None) -> str:
    """A paragraph on each line, with sections such as `Args:` as lists."""
    paragraphs = []
    for paragraph in inspect.cleandoc(docstring or "").split("\n\n"):
        title, _, rest = paragraph.partition("\n")
        if title in ("Args:", "Attributes:", "Raises:"):
            items = re.split(r"\n(?=\S)", textwrap.dedent(rest))
            lines = [re.sub(r"^(\S+):", r"- `\1`:", " ".join(item.split())) for item in items]
            paragraphs += [title] * (title != "Args:") + ["\n".join(lines)]
        elif paragraph.startswith(("    ", "- ")):
            paragraphs.append(paragraph)
        else:
            paragraphs.append(" ".join(paragraph.split()))
    return "\n\n".join(paragraphs)


if __name__ == "__main__":
    PAGE.write_text(build(), encoding="utf-8")
