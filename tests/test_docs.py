"""The docs name only what exists."""

import re
import runpy

import pytest

from nemo_rl_lite.config.compose import Composer
from nemo_rl_lite.config.settings import is_under, leaves
from nemo_rl_lite.data.prepare import prepare
from tests.jobs import ROOT, SFT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PACKAGE = ROOT / "nemo_rl_lite"
SOURCE_FOLDERS = ("nemo_rl_lite", "tests", "benchmarks", "examples", "configs", "docs", ".ci")
PLACEHOLDER_FILES = {"file.py", "my_rewards.py", "best_of_n.py", "toy.py"}
"""These stand for a file that the reader writes."""
PAGES_WITH_OTHER_KEYS = ("from-nemo-rl.md", "api.md")
"""These also name NeMo-RL's keys, and attributes of a `policy` object."""

for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def read(page):
    return page.read_text(encoding="utf-8")


def is_keyword_of(setting, key):
    """The keys of these settings are the user's own."""
    return setting.endswith("_kwargs") and is_under(key, setting)


def anchors_of(page):
    """As GitHub derives them from the headings."""
    headings = re.findall(r"^#+ (.+)", read(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def missing_source_paths(text):
    """A path from the repository's root must exist there. Any other Python file or folder must end a source path."""
    sources = [path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*.py")]
    sources += ROOT.glob("*.py")
    known = {path.as_posix() for path in sources} | {path.parent.as_posix() for path in sources}
    package_folders = {path.parent.name for path in PACKAGE.rglob("*.py")}
    missing = []
    for word in re.findall(r"[\w./*-]+", re.sub(r"\]\([^)]*\)", "]", text)):  # links have a test of their own
        path = word.rstrip(".")
        first, slash, _ = path.partition("/")
        if path.startswith("/") or path.rpartition("/")[2] in PLACEHOLDER_FILES:
            continue
        if slash and first in SOURCE_FOLDERS:
            exists = any(ROOT.glob(path))
        elif path.endswith(".py") or (path.endswith("/") and first in package_folders):
            ending = "/" + path.rstrip("/")
            exists = any(source.endswith(ending) for source in known)
        else:
            continue
        if not exists:
            missing.append(path)
    return missing


@pytest.mark.parametrize("script", ["docs/make_settings.py", "docs/make_nemo_rl_keys.py"])
def test_a_generated_page_is_current(script):
    generator = runpy.run_path(str(ROOT / script))
    assert read(generator["FILE"]) == generator["page"](), f"Run {script}."


@for_each_page
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read(page)):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            assert anchor in anchors_of(target)


@for_each_page
def test_source_and_test_paths_exist(page):
    assert missing_source_paths(read(page)) == []


@for_each_page
def test_modules_that_commands_run_exist(page):
    for module in re.findall(r"python -m ((?:nemo_rl_lite|benchmarks)[\w.]*\w)", read(page)):
        path = ROOT / module.replace(".", "/")
        assert path.with_suffix(".py").exists() or (path / "__main__.py").exists(), module


@for_each_page
def test_recipes_exist(page):
    of_examples = (file.stem for file in ROOT.glob("examples/*/recipe/*.yaml"))
    known = {*Composer().files("recipe"), *of_examples, "NAME"}
    for names in re.findall(r"\+recipe=([\w.,-]*\w)", read(page)):
        assert set(names.split(",")) <= known


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.name not in PAGES_WITH_OTHER_KEYS], ids=lambda page: page.name
)
def test_settings_exist(page):
    sections = "policy|grpo|sft|dpo|rm|distillation|teacher|loss_fn|env|data|cluster|checkpointing|logger"
    keys = re.findall(rf"[ `']((?:{sections})\.[a-z_.0-9]+)[=`]", read(page))
    known = leaves()
    unknown = [key for key in keys if not any(is_under(leaf, key) or is_keyword_of(leaf, key) for leaf in known)]
    assert [key for key in unknown if not key.endswith(".py")] == []


@pytest.mark.parametrize(("page", "settings", "least"), [("data", SFT, 8), ("preferences", {"algorithm": "dpo"}, 4)])
def test_each_row_of_a_page_on_data_trains(job, tmp_path, page, settings, least):
    rows = re.findall(r"```json\n(.*?)```", read(ROOT / f"docs/{page}.md"), re.DOTALL)
    file = tmp_path / "rows.jsonl"
    file.write_text("".join(row.replace("\n", "") + "\n" for row in rows))
    data = prepare(job.plan(settings, {"data.train.data_path": str(file)}, length=1024))
    assert len(data.train) == len(rows) >= least
