#!/usr/bin/env bash
# For several machines, run it on each with NNODES, NODE_RANK, MASTER_ADDR and PORT set.
set -euo pipefail
[ $# -ge 2 ] || { echo "usage: $0 CONFIG GPUS [flags of train.py]" >&2; exit 2; }
exec bash "$(dirname "$0")/torchrun.sh" "$2" train.py "$1" "${@:3}"
