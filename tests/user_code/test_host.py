"""What becomes of users' processes when their driver is killed, and while it lives."""

import os
import signal
import subprocess
import sys

import psutil

from nemo_rl_lite.config.env import EnvConfig
from nemo_rl_lite.driver.rollout.process_pool import ProcessPool
from nemo_rl_lite.driver.tracking import lines
from tests.jobs import ROOT
from tests.launch.running import wait_until
from tests.rollouts import ENVIRONMENTS

DRIVER = """
import sys
from nemo_rl_lite.config.env import EnvConfig
from nemo_rl_lite.driver.rollout.process_pool import ProcessPool
from nemo_rl_lite.driver.rollout.tasks import all_of
from nemo_rl_lite.environments import instance

config = EnvConfig(environment=sys.argv[1], environment_kwargs={"log": sys.argv[2]})

async def play(at):
    async with pool.episode_process() as process:
        await process.call(instance.reset, "Faulty", {"fault": "hang", "at": at}, 0, 100, timeout=300)
        await process.call(instance.step, "", 100, timeout=300)

with ProcessPool(config) as pool:
    pool.run(all_of([play("reset"), play("step")]))
"""


def test_a_killed_driver_s_environments_close_and_leave_no_process(tmp_path):
    log = tmp_path / "events.jsonl"
    with psutil.Popen([sys.executable, "-c", DRIVER, f"{ENVIRONMENTS}:Faulty", log], cwd=ROOT) as driver:
        wait_until(lambda: len(list(lines.read(log))) == 2 or driver.poll())
        started = driver.children(recursive=True)
        driver.kill()
    assert len(started) >= 5
    wait_until(lambda: not any(one.is_running() and one.status() != psutil.STATUS_ZOMBIE for one in started), 10)
    assert [event["event"] for event in lines.read(log)] == ["reset", "reset", "close", "close"]


def start_daemon():
    """Returns the id of a process that has left both its parent and its process group."""
    return int(subprocess.check_output(["sh", "-c", "setsid sleep 300 >/dev/null & echo $!"]))


def test_a_daemon_lives_as_long_as_its_episode_and_signals_for_the_driver_end_neither():
    async def check():
        async with pool.episode_process() as longer:
            kept = await longer.call(start_daemon, timeout=60)
            async with pool.episode_process() as shorter:
                ended = await shorter.call(start_daemon, timeout=60)
            wait_until(lambda: not psutil.pid_exists(ended), 5)
            pid = await longer.call(os.getpid, timeout=60)
            for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
                os.kill(pid, number)
                os.kill(psutil.Process(pid).ppid(), number)
            assert await longer.call(os.getpid, timeout=60) == pid
            assert psutil.pid_exists(kept)
        return kept

    with ProcessPool(EnvConfig(rewards=[])) as pool:
        kept = pool.run(check())
    assert not psutil.pid_exists(kept)
