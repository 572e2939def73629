name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    # The toolkit's image gives nvcc, so the CUDA kernels are compiled and their machine code is checked.
    container: nvidia/cuda:13.0.0-devel-ubuntu24.04
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - run: >-
          apt-get update && apt-get install -y --no-install-recommends
          git make python3-dev python3-venv g++-aarch64-linux-gnu qemu-user
      - uses: actions/checkout@v4
      - run: .ci/run
