"""Build docs/api.md from the signatures and docstrings of the public names.

python -m scripts.reference
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import fields, is_dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import pyro_bnn as bnn
from pyro_bnn.inference.fit import Progress
from pyro_bnn.posterior.diagnostics import Diagnostics
from pyro_bnn.posterior.ensemble import Ensemble
from pyro_bnn.posterior.normal import LaplacePosterior
from pyro_bnn.posterior.sensitivity import Sensitivity
from pyro_bnn.posterior.variational import GuidePosterior

PAGE = Path(__file__).parent.parent / "docs" / "api.md"
RETURNED = [Diagnostics, Ensemble, GuidePosterior, LaplacePosterior, Progress, Sensitivity]
"""Users read these, but never import them."""
RESULTS = (
    bnn.Comparison,
    bnn.Correlations,
    bnn.Posterior,
    bnn.Prediction,
    bnn.singular.Sweep,
    *RETURNED,
)
"""Only the library makes these, so their constructors are not shown."""
INTERNAL = {
    bnn.BNN: ["copy_network", "draw_weights", "output", "require_accepts", "takes_floats", "using"],
    bnn.Posterior: [
        "by_chain",
        "dataset",
        "evaluation",
        "free_energy_terms",
        "parameters",
        "predict_fitted",
    ],
    bnn.guides.Guide: ["draw_normal", "emit_flat", "example", "prepare", "start_narrowing"],
}
"""Members that the package's own modules call on each other, here and in subclasses."""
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
        yield f"A dict with the keys {listed(thing)}."
    elif inspect.isclass(thing):
        yield from class_entry(thing, public)
    else:
        yield f"`{name.split('.')[-1]}{signature(thing)}`"
        yield markdown(thing.__doc__)


def class_entry(cls: type, public: list[Any]) -> Iterator[str]:
    if cls not in RESULTS:
        # A guide's own `__new__` takes anything.
        made_by = cls.__init__ if inspect.isfunction(cls.__init__) else cls
        yield f"`{cls.__name__}{signature(made_by, returns=False)}`"
    # A dataclass without a docstring makes one up.
    yield markdown(ast.get_docstring(definition(cls)))
    bases = [base for base in cls.__mro__[1:] if base in public]
    if bases:
        yield f"It has the members of `{bases[0].__name__}`."
    left_out = {name for base in bases for name in members(base)}
    left_out.update(*(names for owner, names in INTERNAL.items() if issubclass(cls, owner)))
    own = {name: each for name, each in members(cls).items() if name not in left_out}
    if bare := [name + call for name, (call, doc) in own.items() if not doc]:
        yield f"Besides any members below, it has {listed(bare)}."
    for name, (call, doc) in own.items():
        if doc:
            yield f"#### `{cls.__name__}.{name}{call}`"
            yield markdown(doc)


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def members(cls: type) -> dict[str, tuple[str, str | None]]:
    """The signature and docstring of each public member that this package gives to the class."""
    found: dict[str, tuple[str, str | None]] = {}
    for base in reversed(cls.__mro__):
        if not base.__module__.startswith(bnn.__name__):
            continue
        if is_dataclass(base) and base in RESULTS:
            found |= {field.name: ("", None) for field in fields(base)}
        for name, value in vars(base).items():
            inherited = found.get(name, ("", None))[1]
            if isinstance(value, property | cached_property):
                found[name] = "", value.__doc__ or inherited
            elif inspect.isfunction(value) or isinstance(value, classmethod | staticmethod):
                method = getattr(base, name)
                found[name] = signature(method), method.__doc__ or inherited
        found |= {name: ("", doc) for name, doc in attributes(base)}
    return {name: each for name, each in found.items() if not name.startswith("_")}


def definition(cls: type) -> Any:
    return ast.parse(inspect.getsource(cls)).body[0]


def attributes(cls: type) -> Iterator[tuple[str, str]]:
    """Those whose assignment is followed by a docstring, which only the source holds."""
    for node in ast.walk(definition(cls)):
        if isinstance(node, ast.ClassDef) or getattr(node, "name", None) == "__init__":
            for line, after in pairwise(node.body):
                match line, after:
                    case (
                        ast.AnnAssign(target=target) | ast.Assign(targets=[target]),
                        ast.Expr(ast.Constant(str(doc))),
                    ):
                        yield ast.unparse(target).removeprefix("self."), doc


def signature(function: Any, *, returns: bool = True) -> str:
    whole = inspect.signature(function)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in whole.parameters.values()
        if parameter.name != "self" and not parameter.name.startswith("_")
    ]
    text = str(inspect.Signature(parameters))
    if not returns or whole.return_annotation in (whole.empty, None, Any):
        return text
    result = inspect.formatannotation(whole.return_annotation).replace("'", "")
    return text + " -> " + re.sub(r"\w+\.(?=\w)", "", result)


def markdown(docstring: str | None) -> str:
    """A paragraph on each line, with sections such as `Args:` as lists."""
    paragraphs = []
    for paragraph in re.split(r"\n\n(?=\S)", inspect.cleandoc(docstring or "")):
        title, _, rest = paragraph.partition("\n")
        if title in ("Args:", "Attributes:", "Raises:"):
            items = [unwrapped(item) for item in re.split(r"\n(?=\S)", textwrap.dedent(rest))]
            lines = [re.sub(r"^(\S+):", r"- `\1`:", item) for item in items]
            paragraphs += [title] * (title != "Args:") + ["\n".join(lines)]
        else:
            paragraphs.append(unwrapped(paragraph))
    return "\n\n".join(paragraphs)


def unwrapped(text: str) -> str:
    """One line, and another for each item of a list within it."""
    return "\n  - ".join(" ".join(part.split()) for part in re.split(r"\n\s*- ", text))


if __name__ == "__main__":
    PAGE.write_text(build(), encoding="utf-8")
