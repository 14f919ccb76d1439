"""Run tutorials, and refresh what their pages show.

python -m scripts.tutorials [PAGE ...]

A page's Python blocks run in order, as one program, in an empty folder. What a block prints goes
in the `text` block after it. A picture that it saves replaces the one of that name which the page
shows.
"""

import argparse
import ast
import contextlib
import io
import re
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from PIL import Image

PAGES = sorted((Path(__file__).parent.parent / "tutorials").glob("[0-9]*.md"))
BLOCK = re.compile(
    r"^```python\n(?P<code>.*?)^```\n(?:\n```text\n(?P<printed>.*?)^```\n)?", re.DOTALL | re.M
)
PICTURE = re.compile(r"!\[[^\]]*\]\(([^)]+)\)")


@dataclass(frozen=True)
class Run:
    names: dict[str, Any]
    """The program's variables at its end."""
    printed: list[str]
    """By each block."""


def run(page: Path, folder: Path, constants: Mapping[str, Any] | None = None) -> Run:
    """Run the page in `folder`. `constants` replace the values that it gives to those names."""
    text, unused = page.read_text(encoding="utf-8"), dict(constants or {})
    blocks = [_parse(text, match, page, unused) for match in BLOCK.finditer(text)]
    if unused:
        raise ValueError(f"{page.name} does not set {', '.join(unused)}")
    result, filename = Run({"__name__": "__main__"}, []), str(page.resolve())
    plt.switch_backend("agg")
    with contextlib.chdir(folder):
        for block in blocks:
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(compile(block, filename, "exec"), result.names)
            result.printed.append(printed.getvalue())
    plt.close("all")
    saved, shown = {p.name for p in folder.glob("*.png")}, {p.name for p in pictures(page)}
    if saved != shown:
        raise ValueError(f"{page.name} saves {sorted(saved)}, but shows {sorted(shown)}")
    return result


def _parse(text: str, match: re.Match[str], page: Path, unused: dict[str, Any]) -> ast.Module:
    """A block with the page's own line numbers, so that a traceback points into the page."""
    block = ast.parse("\n" * text.count("\n", 0, match.start("code")) + match["code"], page)
    for line in block.body:
        if isinstance(line, ast.Assign) and (name := ast.unparse(line.targets[0])) in unused:
            value = ast.parse(repr(unused.pop(name)), mode="eval").body
            line.value = ast.increment_lineno(value, line.lineno - 1)
    return block


def pictures(page: Path) -> list[Path]:
    return [page.parent / path for path in PICTURE.findall(page.read_text(encoding="utf-8"))]


def refresh(page: Path) -> Run:
    """Nothing is replaced unless the whole page runs."""
    with tempfile.TemporaryDirectory() as folder:
        result = run(page, Path(folder))
        for path in pictures(page):
            with Image.open(Path(folder, path.name)) as picture:
                small = picture.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE)
            small.save(path, optimize=True)
    outputs = iter(result.printed)

    def block(match: re.Match[str]) -> str:
        printed = "".join(f"{line.rstrip()}\n" for line in next(outputs).splitlines())
        return f"```python\n{match['code']}```\n" + (printed and f"\n```text\n{printed}```\n")

    page.write_text(BLOCK.sub(block, page.read_text(encoding="utf-8")), encoding="utf-8")
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", type=Path, nargs="*", default=PAGES)
    for page in parser.parse_args().pages:
        started = time.process_time()
        refresh(page)
        print(f"{page.name}: {time.process_time() - started:.0f} s of CPU", flush=True)


if __name__ == "__main__":
    main()
