"""`-m` on this machine."""

from nemo_rl_lite.cli import main
from tests.jobs import MEGATRON, REWARDS, SFT, finished
from tests.launch.running import AWKWARD, HELD


def test_a_failing_point_stops_no_other(job, unbroken, tmp_path):
    job = job.named(AWKWARD)
    rewards = {"env.rewards": f"['{REWARDS}:broken',length],['{REWARDS}:held']"}
    result = finished([*job.command(HELD, rewards), "-m"], status=1, cwd=tmp_path)
    points = sorted(path for path in job.folder.iterdir() if path.is_dir())
    [good] = [point for point in points if (point / "hf").is_dir()]
    assert len(points) == 2
    assert result.stderr.count("KeyError:") == 1
    assert "1 of 2 points did not finish" in result.stderr
    assert result.stdout.partition("state\n")[2].startswith(good.name)
    assert job.named(f"{AWKWARD}/{good.name}").results() == unbroken.results()
    assert good.name in (job.folder / "report.html").read_text()
    assert not (tmp_path / "ran").exists()


def test_a_sweep_skips_finished_points_and_ranks_by_validation(job, capsys):
    settings = SFT | {"data.train.split_validation_size": 0.3}
    for rate in (0.0, 0.01):
        job.named(f"run/lr={rate}").run(settings, lr=rate)
    assert main([*job.arguments(settings, lr="0.0,0.01"), "-m"]) == 0
    output = capsys.readouterr().out
    assert "0 have not finished" in output
    _, _, table = output.partition("state\n")
    best, second, *_ = table.splitlines()
    assert best.split()[:2] == ["lr=0.01", "val/loss"]
    assert second.split()[:2] == ["lr=0.0", "val/loss"]


def test_a_mistake_in_one_point_starts_none(job, capsys):
    assert main([*job.arguments(SFT), f"{MEGATRON}.tensor_model_parallel_size=1,3", "-m"]) == 2
    assert "tensor_model_parallel_size=3:" in capsys.readouterr().err
    assert not job.folder.exists()
