"""The script of a Slurm job. Users' text is quoted wherever it stands."""

import math
import re
import shutil
import subprocess
import sys
from pathlib import Path
from shlex import join, quote

import nemo_rl_lite
from nemo_rl_lite.config.cluster import SlurmConfig
from nemo_rl_lite.driver.stop_requests import JOB_START, STOP_FILE
from nemo_rl_lite.launch.slurm.mounts import container_mounts
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.preflight.host_memory import GIB, bytes_to_request

SAVED = 75
"""The driver's status when it was asked to stop and has saved: sysexits.h's "try again"."""
BODY = """
# The nodes meet in a folder, and the others leave when it is gone.
meeting=$output/slurm/meeting.$SLURM_JOB_ID.${{SLURM_RESTART_COUNT:-0}}.$$
mkdir -m 700 "$meeting" || exit 1
# A run that was killed or requeued may have left its own request to stop, which is not meant for this one.
grep -qsx signalled "$output/{stop}" && rm -f "$output/{stop}"
trap 'rm -rf "$meeting" "$output/{stop}"' EXIT
trap 'echo signalled >"$output/{stop}"' USR1 TERM INT
export RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \\n')
export HF_HUB_OFFLINE=${{HF_HUB_OFFLINE:-1}} PYTHONUNBUFFERED=1
unset RAY_ADDRESS

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n {nodes})
step() {{ # NODES COMMAND...
    local list=$1; shift
    setsid --wait {srun} \\
        --nodelist="${{list// /,}}" --nodes="$(wc -w <<<"$list")" --ntasks="$(wc -w <<<"$list")" "$@"
}}
unshared='echo "The node $(hostname) does not see $0. output_dir must be shared."; exit 2'
step "${{nodes[*]}}" sh -c "test -d \\"\\$1\\" || {{ $unshared; }}" "$output" "$meeting" || exit
if ((${{#nodes[@]}} > 1)); then
    step "${{nodes[*]:1}}" {python} join "$output/slurm/settings.json" "$meeting" &
fi
step "${{nodes[0]}}" {python} lead "$output/slurm/settings.json" "$meeting" "${{nodes[@]:1}}" &
driver=$!
while kill -0 $driver 2>/dev/null; do wait $driver; done  # a signal ends a wait early
wait $driver
status=$?
rm -rf "$meeting" "$output/{stop}"
wait
"""
REQUEUE = f"""\
if ((status == {SAVED})) && [[ $(squeue --noheader --format=%T --jobs="$SLURM_JOB_ID") == RUNNING ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
"""


def log_of(output_dir: Path, job: str) -> Path:
    return output_dir / "slurm" / f"{job}.log"


def script(plan: Plan, submitted: bool) -> str:
    """Returns the job's script. One that is not `submitted` runs inside the user's own allocation."""
    cluster = plan.settings.cluster
    output = Path(plan.settings.output_dir).absolute()
    source = Path(nemo_rl_lite.__file__).absolute().parent.parent
    lines = ["#!/bin/bash"]
    if submitted:
        lines += [f"#SBATCH {quote(option)}" for option in _directives(plan, output)]
    lines += [
        f"cd {quote(str(Path.cwd()))} || exit 1",
        f"output={quote(str(output))}",
        f"export {JOB_START}=$(date +%s)",
        # srun does not take its allocation's share of a node by itself.
        "export SRUN_CPUS_PER_TASK=${SLURM_CPUS_ON_NODE:-${SLURM_JOB_CPUS_PER_NODE%%[(,]*}}",
    ]
    folders = [Path.cwd(), output]
    if (source / "train.py").exists():  # a checkout, which need not be installed
        lines.append(f"export PYTHONPATH={quote(str(source))}${{PYTHONPATH:+:$PYTHONPATH}}")
        folders.append(source)
    srun = ["srun", "--overlap", "--ntasks-per-node=1", "--export=ALL"]
    python = sys.executable
    if cluster.slurm.container_image:
        srun += [
            f"--container-image={cluster.slurm.container_image}",
            f"--container-mounts={','.join(container_mounts(plan, folders))}",
            f"--container-workdir={Path.cwd()}",
        ]
        python = "python"
    run_job = join([python, "-m", "nemo_rl_lite.launch.job"])
    body = BODY.format(stop=STOP_FILE, nodes=cluster.num_nodes, srun=join(srun), python=run_job)
    if submitted:
        body += REQUEUE
    body += f"exit $((status == {SAVED} ? 1 : status))\n"
    return "\n".join([*lines, body])


def _directives(plan: Plan, output: Path) -> list[str]:
    slurm = plan.settings.cluster.slurm
    cpus_per_worker = slurm.cpus_per_worker or (8 if plan.device == "cuda" else 1)
    options = {
        "job-name": output.name,
        "output": log_of(Path(str(output).replace("%", "%%")), "%j"),
        "open-mode": "append",
        "nodes": plan.settings.cluster.num_nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": plan.workers_per_node * cpus_per_worker,
        "gpus-per-node": plan.workers_per_node if plan.device == "cuda" else None,
        "mem": f"{math.ceil(bytes_to_request(plan) / GIB)}G" if _asks_for_memory(slurm) else None,
        "partition": slurm.partition,
        "account": slurm.account,
        "time": slurm.time,
        "signal": f"B:USR1@{slurm.warning_seconds}",
    }
    return [*(f"--{name}={value}" for name, value in options.items() if value), "--requeue", *slurm.sbatch_options]


def _asks_for_memory(slurm: SlurmConfig) -> bool:
    """Returns whether to add `--mem`. Slurm refuses it beside another such option, and for nodes of unknown memory."""
    if any(re.match(r"--mem(-per-cpu|-per-gpu)?([= ]|$)", option) for option in slurm.sbatch_options):
        return False
    if not shutil.which("sinfo"):  # a dry run away from the cluster
        return True
    listing = subprocess.run(["sinfo", "--noheader", "--exact", "--format=%m"], capture_output=True, text=True)
    return set(listing.stdout.split()) != {"1"}  # the default of RealMemory, in megabytes
