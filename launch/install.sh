#!/usr/bin/env bash
# Installs lorafleet into .venv, with a torch build that suits this machine's GPUs, driver and Python.
# usage: launch/install.sh [EXTRAS]   such as deepspeed or dev,deepspeed
#        launch/install.sh --which    only says which torch it would take
# PYTHON picks the interpreter. CUDA_VISIBLE_DEVICES picks the GPUs to serve, by nvidia-smi's numbers or by UUID.
set -euo pipefail
cd "$(dirname "$0")/.."

# The first row that fits wins. GPUs go by compute capability without the dot: 6.1 is 61, and no GPU is 0.
# CUDA 12 needs driver 525, Blackwell GPUs (100 and up) need 570, and CUDA 13 needs 580.
# A version with +cu comes from PyTorch's own index. No build has both Pascal and Blackwell.
#
# torch         machine  oldest  newest  oldest  newest  why
#                        GPU     GPU     driver  Python
BUILDS="\
  2.13.0+cpu    x86_64   0       0       0       3.14
  2.13.0        x86_64   75      121     580     3.14    CUDA 13
  2.10.0        x86_64   70      90      525     3.14    the last on PyPI for CUDA 12, and with the V100
  2.10.0        x86_64   70      120     570     3.14
  2.7.1         x86_64   60      90      525     3.13    the last on PyPI with Pascal
  2.13.0+cu126  x86_64   60      90      525     3.14    Pascal with a Python that is too new for 2.7.1
  2.13.0+cpu    aarch64  0       0       0       3.14
  2.13.0        aarch64  80      121     580     3.14    CUDA 13
  2.10.0+cu128  aarch64  80      90      525     3.14    PyPI's 2.10.0 for aarch64 has no CUDA
  2.10.0+cu128  aarch64  80      120     570     3.14"

refuse() {
  echo "install.sh: $*" >&2
  exit 2
}

version_of() {
  "$1" -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null
}

# Sets python, python_version, and python_remedy: how to get another Python.
find_python() {
  python=${PYTHON:-python3}
  python_remedy="Set PYTHON to"
  if [ -x .venv/bin/pip ]; then
    # An existing .venv is reused, so its Python is the one that torch must suit.
    python=${PYTHON:-.venv/bin/python}
    python_remedy="Remove .venv and set PYTHON to"
  fi
  if ! python_version=$(version_of "$python"); then
    refuse "$python does not run. $python_remedy Python 3.10 or newer."
  fi
  if [ "${python_version%.*}" -lt 3 ] || [ "${python_version#*.}" -lt 10 ]; then
    refuse "$python is older than 3.10. $python_remedy a newer interpreter."
  fi
}

# Narrows gpus to those that CUDA_VISIBLE_DEVICES names.
keep_visible_gpus() {
  local visible=${CUDA_VISIBLE_DEVICES:-}
  local wanted found kinds
  local kept=""
  case $visible in
    "" | -1) return ;; # hiding every GPU is for one run, and a CUDA build runs on the CPU too
    *MIG-*) return ;;  # the name of a slice does not say which GPU it is on
  esac
  for wanted in ${visible//,/ }; do
    if [[ $wanted == -* ]]; then
      break # CUDA stops reading at a negative number
    fi
    # CUDA accepts the start of a UUID.
    found=$(awk -F ', ' -v wanted="$wanted" '$3 == wanted || index($4, wanted) == 1' <<<"$gpus")
    if [ -z "$found" ]; then
      refuse "CUDA_VISIBLE_DEVICES names $wanted, which nvidia-smi does not list. Correct or unset it."
    fi
    kept+=$found$'\n'
  done
  kinds=$(cut -d , -f 1 <<<"$gpus" | sort -u | wc -l)
  if [ "$kinds" -gt 1 ] && [[ $visible != GPU-* && ${CUDA_DEVICE_ORDER:-} != PCI_BUS_ID ]]; then
    # Left alone, CUDA numbers the fastest GPU first.
    echo "install.sh: going by nvidia-smi's GPU numbers. Export CUDA_DEVICE_ORDER=PCI_BUS_ID so that torch does too." >&2
  fi
  if [ -n "$kept" ]; then
    gpus=${kept%$'\n'}
  fi
}

# Sets oldest and newest (compute capabilities, such as 8.6) and driver (such as 580). All are 0 without a GPU.
find_gpus() {
  local gpus capabilities
  oldest=0
  newest=0
  driver=0
  gpus=$(nvidia-smi --query-gpu=compute_cap,driver_version,index,uuid --format=csv,noheader 2>/dev/null) || gpus=
  if [ -z "$gpus" ]; then
    # An old nvidia-smi lists its GPUs, but does not know compute_cap.
    if [[ $(nvidia-smi -L 2>/dev/null) == GPU* ]]; then
      refuse "this NVIDIA driver is too old for CUDA 12. Install version 525 or newer."
    fi
    return
  fi
  keep_visible_gpus
  if grep -Evq '^[0-9]+\.[0-9], [0-9]+\.' <<<"$gpus"; then
    refuse "nvidia-smi cannot read a GPU. Repair the driver, or leave that GPU out with CUDA_VISIBLE_DEVICES."
  fi
  capabilities=$(cut -d , -f 1 <<<"$gpus" | sort -V)
  oldest=$(head -n 1 <<<"$capabilities")
  newest=$(tail -n 1 <<<"$capabilities")
  driver=$(awk -F ', ' 'NR == 1 { print int($2) }' <<<"$gpus")
  if grep -qx '8\.7' <<<"$capabilities"; then
    # Unlike other 8.x GPUs, it cannot run code built for 8.0.
    refuse "a Jetson Orin needs NVIDIA's own torch build. Install that, then run: pip install ."
  fi
}

# Sets torch to the first build that fits. If none does, says what stood in the way of the closest.
choose_torch() {
  local machine build build_machine oldest_gpu newest_gpu oldest_driver newest_python
  local known_machine=""
  local needed_driver=""
  local needed_python=""
  machine=$(uname -m)
  while read -r build build_machine oldest_gpu newest_gpu oldest_driver newest_python _; do
    if [ "$machine" != "$build_machine" ]; then
      continue
    fi
    known_machine=yes
    if [ "${oldest/./}" -lt "$oldest_gpu" ] || [ "${newest/./}" -gt "$newest_gpu" ]; then
      continue
    fi
    if [ "$driver" -lt "$oldest_driver" ]; then
      if [ -z "$needed_driver" ] || [ "$oldest_driver" -lt "$needed_driver" ]; then
        needed_driver=$oldest_driver
      fi
    elif [ "${python_version#*.}" -gt "${newest_python#*.}" ]; then
      needed_python=$newest_python
    else
      torch=$build
      return
    fi
  done <<<"$BUILDS"

  if [ -z "$known_machine" ]; then
    refuse "torch and Triton have no builds for $machine. Use Linux on x86_64 or aarch64."
  elif [ -n "$needed_python" ]; then
    refuse "Python $python_version is too new for the torch builds that lorafleet uses." \
      "$python_remedy python$needed_python or older."
  elif [ -n "$needed_driver" ]; then
    refuse "NVIDIA driver $driver is too old for torch on these GPUs. Install version $needed_driver or newer."
  elif [ "${oldest/./}" -lt 60 ]; then
    refuse "a GPU has compute capability $oldest, and lorafleet needs 6.0 (Pascal) or newer." \
      "Choose other GPUs with CUDA_VISIBLE_DEVICES."
  elif [ "$oldest" != "$newest" ]; then
    refuse "no torch build for $machine serves both compute capability $oldest and $newest." \
      "Choose GPUs with CUDA_VISIBLE_DEVICES, here and when you train."
  else
    refuse "no torch build that lorafleet uses serves compute capability $oldest on $machine." \
      "Install one that does, then run: pip install ."
  fi
}

install() {
  .venv/bin/python -m pip install --quiet "$@"
}

find_python
find_gpus
choose_torch
if [ "${1:-}" = --which ]; then
  echo "$torch"
  exit
fi

if [ ! -x .venv/bin/pip ]; then
  "$python" -m venv .venv
elif [ "$(version_of .venv/bin/python)" != "$python_version" ]; then
  refuse ".venv was not made by Python $python_version, which PYTHON names. Remove .venv, or unset PYTHON."
fi

echo "Installing torch $torch and lorafleet into .venv"
if [[ $torch == *+cpu ]]; then
  # PyPI's own Linux build works without a GPU too, but is several gigabytes.
  install "torch==$torch" 2>/dev/null ||
    install --retries 1 --index-url https://download.pytorch.org/whl/cpu "torch==$torch" ||
    install "torch==${torch%+cpu}"
  install triton==3.7.1 # the CPU build does not bring it
elif [[ $torch == *+cu* ]]; then
  install --extra-index-url "https://download.pytorch.org/whl/${torch#*+}" "torch==$torch"
else
  # With ==, pip would keep a CPU build of the same version that an earlier run installed.
  install "torch===$torch"
fi
# Naming torch again keeps pip from replacing it to suit another package.
install --editable ".${1:+[$1]}" "torch==${torch%+cpu}"
