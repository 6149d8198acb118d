#!/usr/bin/env bash
# Submit slurm.sbatch with a command to a two-node Slurm cluster on this Linux machine:
#     cluster/local-slurm.sh python -m tests.slurm_job
# Needs root, two CPUs, and Debian's slurm-wlm, munge and iproute2. The daemons run in private
# network, mount and PID namespaces: they reach no other host, and exit with this script.
set -euo pipefail
[ $# -gt 0 ] || { echo "Usage: $0 COMMAND [ARGUMENT...]" >&2; exit 2; }
if [ $$ != 1 ]; then
    hash ip munged slurmctld slurmd sbatch
    exec unshare --net --uts --pid --fork --kill-child --mount-proc "$0" "$@"
fi
trap 'exit 130' INT TERM # PID 1 ignores signals that have no handler

# All state is in this private /run.
mount -t tmpfs -o mode=755 tmpfs /run
mkdir -p /run/munge /run/slurm/node{1,2}
touch /run/slurm/gpu{0..3} # placeholder device files for slurm.sbatch's --gpus-per-node
trap 'tail /run/slurm/*.log >&2' ERR
unset "${!SLURM_@}" RAY_ADDRESS
export SLURM_CONF=/run/slurm/slurm.conf RAY_TMPDIR=/run TMPDIR=/run
export RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES=200000000
cat >"$SLURM_CONF" <<EOF
ClusterName=local
SlurmctldHost=controller
SlurmUser=root
StateSaveLocation=/run/slurm
SlurmdSpoolDir=/run/slurm/%n
SlurmctldLogFile=/run/slurm/controller.log
SlurmdLogFile=/run/slurm/%n.log
SlurmdPidFile=/run/slurm/%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=node[1-2] CoresPerSocket=2 Gres=gpu:4
PartitionName=main Nodes=ALL Default=YES
EOF
echo "Name=gpu File=/run/slurm/gpu[0-3]" >/run/slurm/gres.conf
# No configured plugin uses cgroups, but slurmd would require cgroup v2 to be mounted.
echo "CgroupPlugin=cgroup/v1" >/run/slurm/cgroup.conf
printf '%s\n' "127.0.0.1 localhost" "192.0.2.254 controller" "192.0.2."{"1 node1","2 node2"} >/run/hosts
mount --bind /run/hosts /etc/hosts

hostname controller
ip link set lo up
ip link add bridge0 up type bridge
ip address add 192.0.2.254/24 dev bridge0
mungekey --keyfile=/run/munge/key
munged --key-file=/run/munge/key --log-file=/run/munge/log --seed-file=/run/munge/seed
slurmctld
for index in 1 2; do
    node=node$index
    ip netns add "$node"
    ip link add "$node" up master bridge0 type veth peer name eth0 netns "$node"
    ip netns exec "$node" unshare --uts sh -ec "hostname $node; ip link set lo up
        ip address add 192.0.2.$index/24 dev eth0; ip link set eth0 up; slurmd"
done

touch /run/slurm/job.out
tail --follow /run/slurm/job.out &
timeout 600 sbatch --wait --nodes=2 --cpus-per-task=2 --output=/run/slurm/job.out \
    "$(dirname "$0")/slurm.sbatch" "$@"
