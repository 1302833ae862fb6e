"""The docs name what exists."""

import re
import runpy

import pytest

from nemo_rl_lite.config.compose import Composer
from nemo_rl_lite.config.settings import is_under, leaves
from nemo_rl_lite.data.prepare import prepare
from tests.jobs import ROOT, SFT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_settings_reference_is_current():
    maker = runpy.run_path(str(ROOT / "docs/make_settings.py"))
    assert maker["FILE"].read_text(encoding="utf-8") == maker["page"](), "Run docs/make_settings.py."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_settings_and_recipes_exist(page):
    text = page.read_text(encoding="utf-8")
    assert all((page.parent / link).exists() for link in re.findall(r"\]\((?!http)([^)#]+)", text))
    known = {*Composer().files("recipe"), *Composer(ROOT / "examples/calculator").files("recipe"), "NAME"}
    assert {name for names in re.findall(r"\+recipe=([\w.,-]+)", text) for name in names.split(",")} <= known
    if page.name not in ("from-nemo-rl.md", "api.md"):
        keys = re.findall(
            r"[ `]((?:policy|grpo|sft|loss_fn|env|data|cluster|checkpointing|logger)\.[a-z_.0-9]+)[=`]", text
        )
        assert [
            key for key in keys if not key.endswith(".py") and not any(is_under(leaf, key) for leaf in leaves())
        ] == []


def test_each_row_of_the_data_page_trains(job, tmp_path):
    rows = re.findall(r"```json\n(.*?)```", (ROOT / "docs/data.md").read_text(encoding="utf-8"), re.DOTALL)
    (file := tmp_path / "rows.jsonl").write_text("".join(row.replace("\n", "") + "\n" for row in rows))
    assert len(prepare(job.plan(SFT, {"data.train.data_path": str(file)}, length=1024)).train) == len(rows) >= 8
