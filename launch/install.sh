#!/usr/bin/env bash
# Installs lorafleet into .venv, with a torch build that has this machine's oldest card.
# usage: launch/install.sh [EXTRAS]   such as deepspeed or dev,deepspeed; PYTHON picks the interpreter
#        launch/install.sh --which    only says which torch it would take
set -euo pipefail
cd "$(dirname "$0")/.."

choose_torch() {
  local cards capability driver
  cards=$(nvidia-smi --query-gpu=compute_cap,driver_version --format=csv,noheader 2>/dev/null) || cards=
  if [ -z "$cards" ]; then
    if nvidia-smi -L 2>/dev/null | grep -q '^GPU'; then
      echo "install.sh: this NVIDIA driver is too old for CUDA 12. Install version 525 or newer." >&2
      return 2
    fi
    echo "2.13.0+cpu"
    return
  fi
  IFS=', ' read -r capability driver < <(sort -V <<<"$cards")
  if [ "${capability/./}" -lt 60 ]; then
    echo "install.sh: a card has compute capability $capability. lorafleet needs 6.0 (Pascal) or newer." >&2
    return 2
  elif [ "${capability/./}" -lt 70 ]; then
    echo 2.7.1 # the last on PyPI with Pascal
  elif [ "${capability/./}" -lt 75 ] || [ "${driver%%.*}" -lt 580 ]; then
    echo 2.10.0 # the last on PyPI with the V100, and the last for CUDA 12 drivers
  else
    echo 2.13.0
  fi
}

torch=$(choose_torch)
if [ "${1:-}" = --which ]; then
  echo "$torch"
  exit
fi

python=${PYTHON:-python3}
if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))'; then
  echo "install.sh: $python is older than 3.10. Set PYTHON to a newer interpreter." >&2
  exit 2
fi
[ -x .venv/bin/pip ] || "$python" -m venv .venv
install() { .venv/bin/python -m pip install --quiet "$@"; }

echo "Installing torch $torch and lorafleet into .venv"
if [[ $torch == *+cpu ]]; then
  # PyPI's own Linux build works without a card too, but is several gigabytes.
  install "torch==$torch" 2>/dev/null ||
    install --retries 1 --index-url https://download.pytorch.org/whl/cpu "torch==$torch" ||
    install "torch==${torch%+cpu}"
  install triton==3.7.1 # the CPU build does not bring it
else
  install "torch==$torch"
fi
install --editable ".${1:+[$1]}" "torch==${torch%+cpu}"
