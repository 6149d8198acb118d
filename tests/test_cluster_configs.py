"""The files in cluster/, checked against how their platforms interpret them."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path
from unittest.mock import Mock

import pytest
import yaml
from ray.autoscaler._private.command_runner import DockerCommandRunner

CLUSTER_DIRECTORY = Path(__file__).parent.parent / "cluster"
DOCKERFILE = (CLUSTER_DIRECTORY / "Dockerfile").read_text()
LAUNCHER = yaml.safe_load((CLUSTER_DIRECTORY / "launcher.yaml").read_text())


def get_docker_run_arguments(as_head):
    """Return the `docker run` command that `ray up` builds on a mock host with NVIDIA's runtime."""
    outputs = {
        "command -v": "/usr/bin/docker",
        ".Config.Env": json.dumps(re.findall(r"^ENV (\S+)$", DOCKERFILE, re.MULTILINE)),
        ".Runtimes": "nvidia-container-runtime",
        "meminfo": "MemAvailable: 1000000 kB",
    }
    commands = []

    def record_command(command, **_):
        commands.append(command)
        return next((text for key, text in outputs.items() if key in command), "").encode()

    runner = DockerCommandRunner(
        LAUNCHER["docker"],
        log_prefix="",
        node_id="node",
        provider=Mock(),
        auth_config=LAUNCHER["auth"],
        cluster_name=LAUNCHER["cluster_name"],
        process_runner=Mock(),
        use_internal_ip=True,
    )
    runner.ssh_command_runner.run = record_command
    runner.run_init(as_head=as_head, file_mounts=LAUNCHER["file_mounts"], sync_run_yet=True)
    [command] = [command for command in commands if command.startswith("docker run")]
    return shlex.split(command)


@pytest.mark.parametrize("as_head", [True, False])
def test_launcher_mounts_token_in_home_directory_of_image_user(as_head):
    arguments = get_docker_run_arguments(as_head)
    [user] = re.findall(r"^USER (\w+)$", DOCKERFILE, re.MULTILINE)
    assert arguments[arguments.index("-v") + 1].endswith(f":/home/{user}/.ray/auth_token")


def test_launcher_exposes_gpus_to_worker_containers():
    expected = {
        "--runtime=nvidia",
        "--env=NVIDIA_VISIBLE_DEVICES=all",
        "--env=NVIDIA_DRIVER_CAPABILITIES=compute,utility",
    }
    assert expected <= set(get_docker_run_arguments(as_head=False))


@pytest.mark.parametrize(("node_count", "step_count"), [(1, 1), (3, 2)])
def test_every_slurm_step_requests_the_cpus_that_ray_advertises(node_count, step_count, tmp_path):
    stubs = {
        "srun": 'echo "$@"',
        "getent": "echo 127.0.0.1",
        "python": "echo token",
        "ray": "true",
    }
    for name, body in stubs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    environment = {
        "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
        "SLURMD_NODENAME": "node1",
        "SLURM_JOB_ID": "1",
        "SLURM_JOB_NUM_NODES": str(node_count),
        "SLURM_CPUS_PER_TASK": "6",
    }
    command = ["bash", CLUSTER_DIRECTORY / "slurm.sbatch", "true"]
    steps = subprocess.check_output(command, env=environment, text=True).splitlines()
    assert len(steps) == step_count
    for step in steps:
        assert re.search(r"--cpus-per-task=6 .*ray start .*--num-cpus=6 ", step)
