#!/usr/bin/env bash
# torchrun for mixed or old GPUs in one machine. Arguments go to `lorafleet train`.
#   launch/mixed.sh CONFIG [--key value ...]
# The largest GPU becomes rank 0, since a pipeline's first stage holds the most activations.
# CUDA_VISIBLE_DEVICES picks other GPUs or another order, by nvidia-smi's numbers.
# Copies between GPUs go through the host, because direct ones are corrupt on some boards. If `lorafleet doctor`
# finds that they work, NCCL_P2P_DISABLE=0 allows them.
set -euo pipefail

# By default CUDA numbers GPUs by its guess at their speed, unlike nvidia-smi.
export CUDA_DEVICE_ORDER=PCI_BUS_ID
export NCCL_P2P_DISABLE=${NCCL_P2P_DISABLE:-1}

gpus=$(nvidia-smi --query-gpu=index,memory.total,uuid,name --format=csv,noheader,nounits 2>/dev/null) || gpus=
if [ -z "$gpus" ]; then
  echo "mixed.sh: nvidia-smi lists no GPU. Check the driver with \`lorafleet doctor\`." >&2
  exit 2
fi
largest_first=$(sort -t, -k2,2nr -k1,1n <<<"$gpus" | cut -d, -f1 | paste -sd,)
export CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES:-$largest_first}

rank=0
for wanted in ${CUDA_VISIBLE_DEVICES//,/ }; do
  gpu=$(awk -F', ' -v id="$wanted" '$1 == id || index($3, id) == 1 { print "GPU " $1 ", " $4 ", " $2 " MiB" }' <<<"$gpus")
  if [ -z "$gpu" ]; then
    echo "mixed.sh: CUDA_VISIBLE_DEVICES names $wanted, which nvidia-smi does not list. Fix or unset it." >&2
    exit 2
  fi
  echo "rank $rank: $gpu" >&2
  rank=$((rank + 1))
done
NPROC_PER_NODE=$rank exec "$(dirname "$0")/torchrun.sh" "$@"
