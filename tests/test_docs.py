"""The manual against the code: its reference is complete and current, and its links resolve."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest

import jaxsvd
import jaxsvd.optax
import jaxsvd.plot

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PUBLIC = {name: getattr(jaxsvd, name) for name in jaxsvd.__all__} | {
    f"plot.{name}": getattr(jaxsvd.plot, name) for name in jaxsvd.plot.__all__
}
PUBLIC |= {f"optax.{name}": getattr(jaxsvd.optax, name) for name in jaxsvd.optax.__all__}
ENTRIES = re.findall(
    r"^### `(\S+)`\n(.*?)(?=^#|\Z)", (ROOT / "docs/api.md").read_text("utf-8"), re.M | re.S
)


def as_written(function):
    """A function's name and parameters, without annotations or ``self``."""
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return function.__name__ + str(inspect.Signature(bare)).replace("'", '"')


def members(cls):
    """Public fields and properties by name, and methods with their parameters."""
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    found = [field.name for field in fields]
    for name, member in inspect.getmembers(cls):
        if not name.startswith("_") and name not in dir(RuntimeWarning):
            found.append(as_written(member) if inspect.isfunction(member) else name)
    return sorted(name for name in found if not name.startswith("_"))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)


def links(page):
    """The file and the anchor of each relative link."""
    for target in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_reference_has_one_entry_for_each_public_name():
    assert sorted(name for name, _ in ENTRIES) == sorted(PUBLIC)


@pytest.mark.parametrize("name", [name for name in PUBLIC if inspect.isfunction(PUBLIC[name])])
def test_the_reference_gives_the_real_signature(name):
    lines = re.findall(r"^ {4,}(.*)", dict(ENTRIES)[name], re.M)
    assert " ".join(lines) == as_written(PUBLIC[name])


@pytest.mark.parametrize("name", [name for name in PUBLIC if inspect.isclass(PUBLIC[name])])
def test_the_reference_gives_every_member_and_the_order_of_unpacking(name):
    entry, cls = dict(ENTRIES)[name], PUBLIC[name]
    first_cells = " ".join(re.findall(r"^\|(.*?)\|", entry, re.M))
    assert sorted(re.findall(r"`(.*?)`", first_cells)) == members(cls)
    unpacks = "".join(re.findall(r"Unpacks as `(.*?)`", entry))
    assert unpacks == ", ".join(getattr(cls, "_unpacks", ()))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_relative_links_resolve(page):
    for path, anchor in links(page):
        assert path.exists(), path
        assert not anchor or anchor in anchors(path), f"{path}#{anchor}"


def test_the_readme_links_to_every_page():
    linked = {path for path, _ in links(ROOT / "README.md")}
    assert not {page.resolve() for page in (ROOT / "docs").glob("*.md")} - linked
