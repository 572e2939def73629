#!/usr/bin/env bash
# Run on each node, in a folder that all of them share:
#   NODES=4 NODE_RANK=0 MASTER_ADDR=node0 train/many_nodes.sh stage2_7b [key=value ...]
# PROCESSES sets the number on each node, if not one for each GPU.
set -euo pipefail

exec torchrun \
  --nnodes "${NODES:?set NODES to the number of nodes}" \
  --node-rank "${NODE_RANK:?set NODE_RANK to the number of this node, from 0}" \
  --master-addr "${MASTER_ADDR:?set MASTER_ADDR to the address of node 0}" \
  --master-port "${MASTER_PORT:-29500}" \
  --nproc-per-node "${PROCESSES:-gpu}" \
  -m divid train "$@"
