"""`-m`: checks every point, runs those that have not finished, and ranks them all."""

import hashlib
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from nemo_rl_lite.driver.run import prepared
from nemo_rl_lite.driver.run_directory import RunDirectory
from nemo_rl_lite.driver.stop_requests import StopRequests
from nemo_rl_lite.driver.tracking import ranking, report
from nemo_rl_lite.driver.tracking.console import say
from nemo_rl_lite.errors import RunError, UserError
from nemo_rl_lite.launch.slurm import submit
from nemo_rl_lite.launch.sweep import slots
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.preflight import make_plan
from nemo_rl_lite.preflight.host_checks import allocated_nodes

LONGEST_NAME = 120
LOG_TAIL_BYTES = 1500


def sweep(points: Sequence[Sequence[str]], compose: Callable[[Sequence[str]], dict[str, Any]]) -> None:
    """Runs a sweep. Each point is a list of overrides, and all lists have the same keys in the same order."""
    by_name = dict(zip(_names(points), points, strict=True))
    if len(by_name) < len(points):
        raise UserError("The sweep has the same point twice.")

    def plan_of(name: str) -> Plan:
        given = compose(by_name[name])
        return make_plan(given | {"output_dir": os.path.join(str(given["output_dir"]), name)})

    plans = _for_all(list(by_name), plan_of)
    if len({(plan.settings.cluster.launcher, plan.device, plan.settings.dry_run) for plan in plans.values()}) > 1:
        raise UserError("All points of a sweep must have the same launcher, device and dry_run.")
    unfinished = _for_all(list(plans), lambda name: _is_unfinished(plans[name]))
    if next(iter(plans.values())).settings.dry_run:
        say("\n".join([*plans, f"The dry run found nothing wrong in these {len(plans)} points."]))
        return
    folders = {name: Path(plan.settings.output_dir).absolute() for name, plan in plans.items()}
    root = Path(os.path.commonpath([folder.parent for folder in folders.values()]))
    report.check_room(root / report.NAME)
    say(f"{len(plans)} points in {root}, of which {sum(unfinished.values())} have not finished.")
    failed = _run([plans[name] for name in plans if unfinished[name]], root, unfinished)
    say(f"\n{ranking.table(plans, {name for name in plans if unfinished[name]})}")
    report.write(root / report.NAME, folders)
    say(f"The curves are in {root / report.NAME}")
    left = sum(unfinished.values())
    if left:
        raise RunError("\n".join([*failed, f"{left} of {len(plans)} points did not finish. Run again to resume them."]))


def _run(plans: list[Plan], root: Path, unfinished: dict[str, bool]) -> list[str]:
    """Runs the points and keeps `unfinished` up to date. Returns the ends of the failed points' logs."""
    failures = []

    def collect(ended: slots.Ended) -> None:
        for plan, log in ended:
            directory = RunDirectory(plan.settings.output_dir)
            name = directory.folder.name
            unfinished[name] = not directory.is_finished
            say(f"{'Failed' if unfinished[name] else 'Finished'} {name}")
            if unfinished[name]:
                tail = log.read_bytes()[-LOG_TAIL_BYTES:].decode(errors="replace") if log.exists() else ""
                failures.append("\n    ".join([f"\n{name}: the end of {log}", *tail.splitlines()[-6:]]))

    if plans and plans[0].settings.cluster.launcher == "slurm" and not allocated_nodes():
        collect(slots.as_slurm_jobs(plans))
    elif plans:
        with StopRequests(root, None) as stop:
            collect(slots.as_processes(plans, stop))
    return failures


def _is_unfinished(plan: Plan) -> bool:
    """Returns whether the point has work left. Prepares its data, so that points which share it build it once."""
    settings = plan.settings
    if settings.cluster.launcher == "slurm" and not settings.dry_run and submit.queued_job(Path(settings.output_dir)):
        return True
    with prepared(plan, announce=False) as ready:
        return not ready.is_finished


def _for_all[Result](names: list[str], check: Callable[[str], Result]) -> dict[str, Result]:
    """Returns each point's result, or raises one error with the mistakes of all points."""
    results: dict[str, Result] = {}
    refused: dict[str, list[str]] = {}
    for name in names:
        try:
            results[name] = check(name)
        except UserError as error:
            refused.setdefault(str(error), []).append(name)
    if refused:
        reasons = [f"{'; '.join(group)}:\n{message}" for message, group in refused.items()]
        raise UserError("\n\n".join([*reasons, "No point was started."]))
    return results


def _names(points: Sequence[Sequence[str]]) -> list[str]:
    """Names each point by the values that differ, so that it keeps its folder when the sweep gains others."""
    varied = [index for index, values in enumerate(zip(*points, strict=True)) if len(set(values)) > 1]
    names = []
    for point in points:
        pairs = [point[index].lstrip("+").partition("=")[::2] for index in varied]
        name = ",".join(f"{key.rpartition('.')[2]}={value.strip("'")}" for key, value in pairs) or "run"
        safe = re.sub(r"[^\w=,.+-]", "_", name, flags=re.ASCII)[-LONGEST_NAME:]
        names.append(name if safe == name else f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:6]}")
    return names
