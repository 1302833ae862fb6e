"""An algorithm is added with one file and one line, as docs/architecture.md shows."""

import re
import shutil
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path

import nemo_rl_lite
from nemo_rl_lite.algorithms import MODULES
from tests.jobs import REWARDS, ROOT
from tests.ranks import FORKS

PACKAGE = Path(nemo_rl_lite.__file__).parent


def train_with_package(root, settings):
    """The settings' schema is built on import, so this imports the changed package anew, with its worker in-process."""
    for name in [name for name in sys.modules if name.startswith("nemo_rl_lite")]:
        del sys.modules[name]
    sys.path.insert(0, str(root))
    from nemo_rl_lite.config.compose import Composer
    from nemo_rl_lite.driver.run import run
    from nemo_rl_lite.driver.worker_group import WorkerGroup
    from nemo_rl_lite.preflight import make_plan
    from nemo_rl_lite.worker.worker import Worker

    class InProcess(WorkerGroup):
        def __init__(self, plan, model_folder):
            super().__init__(1)
            self.worker = Worker(plan, 0, f"file://{root}/meet", model_folder)

        def _send(self, rank, call):
            self.result = call.run(self.worker)

        def _receive(self, ranks):
            return {0: self.result}

    @contextmanager
    def launcher(plan, log_folder):
        yield lambda model_folder: nullcontext(InProcess(plan, model_folder))

    composer = Composer()
    [point] = composer.points(settings, sweep=False)
    run(make_plan(composer.settings(point)), launcher)


def test_the_algorithm_on_the_architecture_page_trains_validates_and_exports(job, tmp_path):
    page = (ROOT / "docs/architecture.md").read_text()
    [source] = re.findall(r'```python\n("""algorithms/best_of_n.py""".*?)```', page, re.DOTALL)
    package = shutil.copytree(PACKAGE, tmp_path / "nemo_rl_lite")
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    (package / "algorithms/best_of_n.py").write_text(source)
    registry = package / "algorithms/__init__.py"
    registry.write_text(registry.read_text().replace("MODULES = (", 'MODULES = ("best_of_n", '))
    settings = {
        "algorithm": "best_of_n",
        "best_of_n.keep": 2,
        "best_of_n.num_prompts_per_step": 3,
        "best_of_n.max_num_steps": 2,
        "data.train.split_validation_size": 0.2,
        "env.rewards": [f"{REWARDS}:even_share"],
        "policy.generation.max_new_tokens": 1,
    }

    process = FORKS.Process(target=train_with_package, args=(tmp_path, job.arguments(settings)))
    process.start()
    process.join()

    assert process.exitcode == 0
    assert [line["train/tokens"] for line in job.lines()] == [3 * 2, 3 * 2]
    assert "val/reward" in job.lines()[-1]
    assert (job.folder / "hf/model.safetensors").is_file()


def test_no_code_outside_an_algorithm_compares_its_name():
    comparison = re.compile(r"""algorithm["\]]* (==|!=|in|not in) [(\[{]?["']""")
    assert [file for file in PACKAGE.rglob("*.py") if comparison.search(file.read_text())] == []


def test_every_algorithm_file_is_registered():
    files = (PACKAGE / "algorithms").glob("[!_]*.py")
    assert {file.stem for file in files if "\nALGORITHM = " in file.read_text()} == set(MODULES)
