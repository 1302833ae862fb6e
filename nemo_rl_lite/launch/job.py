"""The processes that a sweep and a Slurm job start: `python -m nemo_rl_lite.launch.job ROLE SETTINGS ...`."""

import json
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from nemo_rl_lite.driver.run import run
from nemo_rl_lite.driver.stop_requests import JOB_START, SIGNALS
from nemo_rl_lite.errors import Saved, exit_status
from nemo_rl_lite.garbage_collector import collect_less_often
from nemo_rl_lite.launch.ray.cluster import joined
from nemo_rl_lite.launch.ray.launcher import on_ray
from nemo_rl_lite.launch.slurm.script import SAVED
from nemo_rl_lite.models import hub
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.preflight import make_plan
from nemo_rl_lite.storage import atomic_files

COMMITS_SUFFIX = ".commits.json"
"""Of the file beside the settings that holds the commit of each hub id."""


def write_settings(plan: Plan, file: Path) -> None:
    """Writes all that `read_plan` needs to make the same plan in another process, or on another node."""
    settings = plan.settings.model_dump()
    settings["cluster"] |= {"device": plan.device, "gpus_per_node": plan.workers_per_node}
    file.parent.mkdir(exist_ok=True)
    atomic_files.write_text(file, json.dumps(settings, indent=2))
    # A branch may move, on the hub or in the cache, while the job waits for its turn.
    models = [plan, *plan.scorers.values()]
    commits = hub.commits(name for one in models for name in (one.model_name, one.settings.policy.tokenizer.name))
    atomic_files.write_text(file.with_suffix(COMMITS_SUFFIX), json.dumps(commits, indent=2))


def read_plan(settings: Path) -> Plan:
    commits_file = settings.with_suffix(COMMITS_SUFFIX)
    if commits_file.is_file():  # a job that an earlier release queued has none
        hub.use_commits(json.loads(commits_file.read_bytes()))
    return make_plan(json.loads(settings.read_bytes()))


def point(settings: Path) -> None:
    """Runs one point of a sweep."""
    run(read_plan(settings), on_ray)


def lead(settings: Path, meeting: str, *others: str) -> None:
    """Runs Ray's head and the driver on the first node. It writes the head's address in the folder `meeting`."""
    plan = read_plan(settings)
    node_ip = _ip_towards(others[0]) if others else None
    write_address = partial(atomic_files.write_text, Path(meeting, "address"))
    started = float(os.environ.get(JOB_START, time.time()))
    try:
        run(plan, partial(on_ray, head_ip=node_ip, invite=write_address), started)
    except Saved as saved:
        print(saved, file=sys.stderr)
        sys.exit(SAVED)


def join(settings: Path, meeting: str) -> None:
    """Makes any other node part of the cluster, until the driver has ended and `meeting` is gone."""
    for number in SIGNALS:  # they are meant for the driver, which needs this node in order to save
        signal.signal(number, lambda *_: None)
    cluster = json.loads(settings.read_bytes())["cluster"]
    address_file = Path(meeting, "address")
    # Listing the folder gets past a network file system's memory of a missing file.
    while address_file.name not in _names_in(meeting):
        if not os.path.isdir(meeting):
            return
        time.sleep(0.2)
    address = address_file.read_text()
    head_ip, _, _ = address.rpartition(":")
    with joined(address, _ip_towards(head_ip), cluster["gpus_per_node"], cluster["device"]):
        while _names_in(meeting):
            time.sleep(0.5)


def _names_in(folder: str) -> list[str]:
    return [path.name for path in Path(folder).glob("*")]


def _ip_towards(node: str) -> str:
    """Returns the IP address by which `node` reaches this one, whose own name often stands for loopback."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((node, 9))  # sends nothing
        return probe.getsockname()[0]


if __name__ == "__main__":
    collect_less_often()
    roles: dict[str, Callable[..., None]] = {"point": point, "lead": lead, "join": join}
    role, settings_file, *rest = sys.argv[1:]
    sys.exit(exit_status(lambda: roles[role](Path(settings_file), *rest)))
