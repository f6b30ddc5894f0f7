#!/usr/bin/env bash
# One rank for each GPU, or one on the CPU. Arguments go to `lorafleet train`.
#   one node:   launch/torchrun.sh CONFIG [--key value ...]
#   several:    on each node, NNODES=2 NODE_RANK=0 MASTER_ADDR=first-node launch/torchrun.sh CONFIG ...
# NPROC_PER_NODE overrides the rank count, and MASTER_PORT the port.
set -euo pipefail
PATH="$PATH:$(dirname "$0")/../.venv/bin"

where=(--standalone)
if [ "${NNODES:-1}" -gt 1 ]; then
  where=(
    --nnodes "$NNODES"
    --node-rank "${NODE_RANK:?number the nodes from 0}"
    --master-addr "${MASTER_ADDR:?give the address of node 0}"
    --master-port "${MASTER_PORT:-29500}"
  )
  # torchrun itself waits in silence.
  echo "Node $NODE_RANK is waiting for nodes 0 to $((NNODES - 1)) at $MASTER_ADDR:${MASTER_PORT:-29500}." >&2
fi
# Without a driver, torchrun cannot count GPUs and ends in a traceback.
ranks=1
if [ -e /dev/nvidiactl ] || nvidia-smi -L >/dev/null 2>&1; then ranks=gpu; fi
exec torchrun "${where[@]}" --nproc-per-node "${NPROC_PER_NODE:-$ranks}" -m engine train "$@"
