#!/usr/bin/env bash
# All GPUs of this machine:  train/one_node.sh stage1_7b [key=value ...]
# PROCESSES sets another number.
set -euo pipefail

exec torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node "${PROCESSES:-gpu}" -m divid train "$@"
