# Every test, with all that any of them needs. A test that would be skipped fails.
name: Weekly

on:
  schedule:
    - cron: "41 3 * * 0"
  workflow_dispatch:

permissions: {}

concurrency:
  group: weekly

jobs:
  tests:
    name: Every test
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: Install
        run: |
          sudo apt-get update -qq
          sudo apt-get install -qq munge openssh-server slurm-client slurmctld slurmd
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
          # The browser's tests look for this name.
          command -v chromium || sudo ln -s "$(command -v google-chrome)" /usr/local/bin/chromium
          PIP_NO_CACHE_DIR=1 make .venv/installed
      # slurmd needs root.
      - name: Run the tests
        run: sudo make test-all ARGS="-n2 --dist=worksteal --skip-nothing"
