name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 110
    env:
      # Every test runs at night, and when someone asks. The numerical ones are then repeated with other seeds and kernels.
      TIER: ${{ (github.event_name == 'schedule' || github.event_name == 'workflow_dispatch') && 'full' || 'services' }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: ${{ runner.temp }}/bin/micromamba
      - name: Let the code sandbox make user namespaces
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      # As root, because the container tests build their own base image.
      - run: sudo --preserve-env env "PATH=$RUNNER_TEMP/bin:$PATH" .ci/run "$TIER"
        env:
          # An index with the CPU build of torch. Without one, pip fetches gigabytes of CUDA.
          PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX }}
