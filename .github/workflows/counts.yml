# Counts the headline cases' work on simulated GPUs. It has no secret and no runner of ours, so it
# also runs for forks.
name: Counts

on:
  pull_request:
    types: [opened, reopened, synchronize, labeled]

permissions: {}

concurrency:
  group: counts-${{ github.ref }}
  cancel-in-progress: true

jobs:
  count:
    name: Count
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: 0
          persist-credentials: false
      - name: Install
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install --quiet --no-cache-dir --editable '.[workloads]'
      - name: Count the work
        env:
          ACCEPTED: ${{ contains(github.event.pull_request.labels.*.name, 'hwbench-accept') }}
        run: |
          mode=(--hw-count --compare-ref=HEAD^1)
          if [[ $ACCEPTED == true ]]; then mode+=(--hw-accept=all --hw-approve-edits); fi
          "$RUNNER_TEMP/venv/bin/python" -m pytest benchmarks "${mode[@]}" \
            -m "headline and a100 and bf16 and eager" "--hw-markdown=$GITHUB_STEP_SUMMARY"
