"""The manual's code runs, and its list of functions is complete."""

import re

import pytest

import alkajit
from alkajit.frontend.functions.table import ELEMENTARY
from reference import CASES
from tests.support import ROOT, run_python
from tools import draw_chart

DOCS = ROOT / "docs"


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/lambdify.md",
        "docs/optimiser.md",
        "docs/precision.md",
        "docs/egraph.md",
        "docs/expressions.md",
        "docs/accuracy.md",
        "docs/arrays.md",
        "docs/reductions.md",
        "docs/gradients.md",
        "docs/jacobians.md",
        "docs/graphs.md",
        "docs/pickling.md",
        "docs/scipy.md",
        "docs/notebooks.md",
        pytest.param("docs/gpu.md", marks=pytest.mark.gpu),
    ],
)
def test_code_in_the_manual_prints_what_it_says(page):
    code = "".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL))
    promised = re.findall(r"print\(.*  # (.*)", code)
    result = run_python("-c", code)
    assert promised
    assert result.stdout.splitlines() == promised, result.stderr


def test_the_manual_lists_every_function():
    page = (ROOT / "docs" / "expressions.md").read_text(encoding="utf-8")
    assert ELEMENTARY.keys() - {"pow"} <= set(re.findall(r"`(\w+)`", page))


def test_the_manual_lists_every_public_name():
    words = set(
        re.findall(r"\w+", "".join((DOCS / page).read_text("utf-8") for page in ("api.md", "errors.md")))
    )
    public = {name: getattr(module, name) for module in (alkajit, alkajit.egraph) for name in module.__all__}
    classes = [
        one for one in public.values() if isinstance(one, type) and not issubclass(one, Exception | str)
    ]
    assert {*public, *(name for one in classes for name in dir(one) if name[0] != "_")} <= words


def test_the_readme_lists_every_page_and_every_link_leads_somewhere():
    readme = ROOT / "README.md"
    assert not [page for page in DOCS.glob("*.md") if f"(docs/{page.name})" not in readme.read_text("utf-8")]
    for page in [readme, *DOCS.glob("*.md")]:
        text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
        for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / path if path else page
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert not heading or heading in anchors, (page.name, path, heading)


def test_the_chart_shows_the_table_of_figures():
    assert (DOCS / "speed.svg").read_text("utf-8") == draw_chart.chart()


def test_the_table_of_functions_is_up_to_date():
    page = (ROOT / "docs" / "functions.md").read_text(encoding="utf-8").replace(r"\|", "|")
    assert not [str(case) for case in CASES if f"| `{case}` | {case.domain} |" not in page]
