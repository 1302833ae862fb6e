# An image for Slurm's Pyxis and for Ray clusters. docs/install.md shows how to build and use it.
FROM ubuntu:24.04

# The compiler stays, since Triton needs it in a run. NCCL reaches InfiniBand through ibverbs; KubeRay probes with wget.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates g++ ibverbs-providers libibverbs1 python3-dev python3-venv wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/nemo_rl_lite
COPY . .
RUN UV_NO_CACHE=1 ./run --no-dev --extra cuda --extra hybrid --extra tensorboard --extra wandb --extra mlflow nemo-rl-lite --help

# CUDA comes with torch. These ask the container's runtime for the host's driver.
ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PATH=/opt/nemo_rl_lite/.venv/bin:$PATH
