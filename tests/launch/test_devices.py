"""Real Ray hands out GPUs that do not exist, which shows who would take which."""

import json
import os
import sys

from tests.jobs import ROOT, finished

SCRIPT = """
import json, os, sys
from dataclasses import replace
from pathlib import Path
from nemo_rl_lite.launch.ray.cluster import connected
from tests.jobs import plan_for

distillation = {"algorithm": "distillation", "teacher.model_name": sys.argv[1]}
plan = replace(plan_for(sys.argv[1], distillation, workers=2), device="cuda")
plan = replace(plan, scorers={"teacher": replace(plan.scorers["teacher"], device="cuda")})
with connected(plan) as cluster:
    import ray
    from nemo_rl_lite.launch.ray import actors, workers

    class ActorWithoutMegatron(actors.Actor):
        def _import_worker(self):
            self.devices_at_import = os.environ.get("CUDA_VISIBLE_DEVICES")

        def devices(self):
            assert self.devices_at_import == os.environ["CUDA_VISIBLE_DEVICES"]
            return self.devices_at_import

    actors.Actor = ActorWithoutMegatron
    with workers.RayWorkers(plan, cluster, Path(sys.argv[2]), print) as started:
        ranks = [*started._trainers.group.actors, *started._scorers["teacher"].group.actors]
        print(json.dumps(ray.get([actor.devices.remote() for actor in ranks])))
"""


def test_each_rank_sees_only_the_gpu_that_ray_gave_it_and_a_teachers_rank_sees_the_same(model, tmp_path):
    env = os.environ | {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "5,3"}
    output = finished([sys.executable, "-c", SCRIPT, model, tmp_path], env=env, cwd=ROOT).stdout
    assert json.loads(output.splitlines()[-1]) in (["3", "5", "3", "5"], ["5", "3", "5", "3"])
