#!/usr/bin/env bash
#SBATCH --job-name=ray-ood
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --gpus-per-node=2
#SBATCH --mem=64G
#SBATCH --time=24:00:00
#SBATCH --signal=B:TERM@120
#SBATCH --requeue

# Runs a command on a Ray cluster made of the job's nodes. From a folder that all nodes share, with
# the virtual environment active:
#
#   ray-ood tune waterbirds --dry-run     # on the login node: fetches the data and the weights
#   sbatch clusters/slurm.sh ray-ood tune waterbirds search.hours=20
#
# Submitting it again continues the run. It has never been run with GPUs: see docs/clusters.md.
set -euo pipefail
[[ $# -gt 0 ]] || set -- python tune_waterbirds.py

export HF_HUB_OFFLINE=${HF_HUB_OFFLINE:-1} RAY_USAGE_STATS_ENABLED=0
# The nodes find the token in your home, which they share.
export RAY_AUTH_MODE=token
ray get-auth-token --generate >/dev/null

port=$((20000 + SLURM_JOB_ID % 10000))
# Ray's default folder, /tmp/ray, may belong to another user of the node.
export RAY_ADDRESS=$HOSTNAME:$port RAY_TMPDIR=${RAY_TMPDIR:-/tmp}/ray-$SLURM_JOB_ID

# Ray would count all that the machine has, and Slurm kills a job that uses more than its share.
node=(--block --disable-usage-stats)
node+=(--num-cpus="$SLURM_CPUS_PER_TASK" --num-gpus="${SLURM_GPUS_ON_NODE:-0}")
megabytes=${SLURM_MEM_PER_NODE:-$((${SLURM_MEM_PER_CPU:-0} * SLURM_CPUS_PER_TASK))}
if ((bytes = megabytes << 20)); then
  node+=(--object-store-memory=$((bytes / 5)) --memory=$((bytes - bytes / 5)))
fi
step=(srun --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_PER_TASK")
steps=()

# Waits until a command succeeds. Ends the job, and its bill, as soon as Ray has failed on a node.
await() {
  until timeout 60 "$@" >/dev/null 2>&1; do
    if ((SECONDS > 600 || $(jobs -rp | wc -l) < ${#steps[@]})); then
      echo "Ray did not start on every node. Its own messages are above." >&2
      exit 1
    fi
    sleep 1
  done
}

"${step[@]}" --nodes=1 --ntasks=1 --nodelist="$SLURMD_NODENAME" \
  ray start --head --port="$port" --dashboard-host=127.0.0.1 "${node[@]}" &
steps+=($!)
await bash -c ": < /dev/tcp/$HOSTNAME/$port"
if ((others = SLURM_JOB_NUM_NODES - 1)); then
  "${step[@]}" --nodes="$others" --ntasks="$others" --exclude="$SLURMD_NODENAME" --kill-on-bad-exit \
    ray start --address="$RAY_ADDRESS" "${node[@]}" &
  steps+=($!)
fi
await python -c "import ray; ray.init(); assert len(ray.nodes()) >= $SLURM_JOB_NUM_NODES"

# The command takes this shell's place, and so gets the SIGTERM. Slurm ends Ray with the job.
exec "$@"
