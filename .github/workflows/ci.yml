name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Make room for two installs of torch
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android
      - name: Run the checks
        # As root, which the tests' SLURM daemons need.
        run: sudo env "PATH=$PATH:/usr/sbin" CI=true bash .ci/run
