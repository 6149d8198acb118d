#!/usr/bin/env bash
# Run a command on a Ray cluster that spans a Slurm allocation. Submit it from a directory that
# every node shares, with kendo-tune's environment active:
#     sbatch cluster/slurm.sbatch python examples/accuracy_vs_latency.py --gpus 1 --storage "$PWD/runs"
#SBATCH --job-name=kendo-tune
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --gpus-per-node=4
#SBATCH --time=24:00:00
set -euo pipefail
[ $# -gt 0 ] || { echo "Usage: sbatch $0 COMMAND [ARGUMENT...]" >&2; exit 2; }

# Other users can reach these nodes' ports. The token is passed only in the job's environment.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0

# This script runs on the allocation's first node, which becomes the head.
head=$SLURMD_NODENAME
port=$((20000 + SLURM_JOB_ID % 10000))
address="$(getent ahostsv4 "$head" | awk 'NR == 1 {print $1}'):$port"
# Since Slurm 22.05, srun does not inherit --cpus-per-task from sbatch.
step_command=(srun --cpus-per-task="$SLURM_CPUS_PER_TASK")
start_command=(ray start --block --num-cpus="$SLURM_CPUS_PER_TASK" --min-worker-port=0 --max-worker-port=0)

# Slurm terminates these steps with the job.
"${step_command[@]}" --nodes=1 --ntasks=1 --nodelist="$head" "${start_command[@]}" --head \
    --node-ip-address="${address%:*}" --port="$port" --include-dashboard=false &
until ray health-check --address="$address" 2>/dev/null; do
    kill -0 $!
    sleep 2
done
worker_count=$((SLURM_JOB_NUM_NODES - 1))
if [ "$worker_count" -gt 0 ]; then
    "${step_command[@]}" --nodes="$worker_count" --ntasks="$worker_count" --exclude="$head" \
        "${start_command[@]}" --address="$address" &
fi

RAY_ADDRESS=$address "$@"
