#!/usr/bin/env bash
# Starts one dist_train.sh on each machine. Set GPUS (in all), GPUS_PER_NODE, CPUS_PER_GPU, SRUN_ARGS.
set -euo pipefail
[ $# -ge 3 ] || { echo "usage: $0 PARTITION JOB_NAME CONFIG [flags of train.py]" >&2; exit 2; }
gpus=${GPUS:-8} per_node=${GPUS_PER_NODE:-8}
((gpus >= per_node)) || per_node=$gpus
((gpus % per_node == 0)) || { echo "GPUS must be a multiple of GPUS_PER_NODE." >&2; exit 2; }
read -ra extra <<<"${SRUN_ARGS:-}"

# Expanded on each machine. Jobs that share one take different ports.
on_each_machine='
    export NNODES=$SLURM_NNODES NODE_RANK=$SLURM_NODEID PORT=${PORT:-$((20000 + SLURM_JOB_ID % 10000))}
    export MASTER_ADDR=$(scontrol show hostnames "$SLURM_STEP_NODELIST" | head -n 1)
    exec bash "$@"'
exec srun --partition="$1" --job-name="$2" --nodes=$((gpus / per_node)) --ntasks-per-node=1 \
    --gres=gpu:"$per_node" --cpus-per-task=$((per_node * ${CPUS_PER_GPU:-5})) --kill-on-bad-exit=1 \
    ${extra[@]+"${extra[@]}"} bash -c "$on_each_machine" - \
    "$(dirname "$0")/dist_train.sh" "$3" "$per_node" "${@:4}"
