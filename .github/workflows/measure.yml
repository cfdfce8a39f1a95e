# The only workflow that uses the self-hosted runners. It has no secret and can write nothing.
name: Measure

on:
  workflow_call:
    inputs:
      purpose:
        description: pull-request, nightly or baselines
        type: string
        required: true
      device:
        description: One of the fleet's devices, or all
        type: string
        default: all
      headline:
        description: Whether to leave out all but the headline cases
        type: boolean
        default: false
      shards:
        description: A JSON list of --hw-shard values, each of which becomes a job
        type: string
        default: '["1/1"]'
      edits-approved:
        description: Whether a maintainer has approved this commit's edits
        type: boolean
        default: false

permissions: {}

jobs:
  fleet:
    name: Read the fleet
    # A pull request's own workflow could call this one, and would then have another ref.
    if: github.ref == 'refs/heads/main'
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    permissions:
      contents: read
    outputs:
      machines: ${{ steps.fleet.outputs.machines }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - id: fleet
        name: Choose the machines
        run: python3 .github/scripts/fleet.py >> "$GITHUB_OUTPUT"
        env:
          HWBENCH_FLEET: ${{ vars.HWBENCH_FLEET }}
          DEVICE: ${{ inputs.device }}

  measure:
    name: ${{ matrix.machine.device }} ${{ matrix.shard }}
    needs: fleet
    runs-on: [self-hosted, linux, "${{ matrix.machine.device }}"]
    # The steps' own limits add up to less, which leaves time to upload the results.
    timeout-minutes: 420
    permissions:
      contents: read
    strategy:
      fail-fast: false
      matrix:
        machine: ${{ fromJSON(needs.fleet.outputs.machines) }}
        shard: ${{ fromJSON(inputs.shards) }}
    env:
      DEVICE: ${{ matrix.machine.device }}
      COUNT: ${{ matrix.machine.count }}
      PRICE: ${{ matrix.machine.price }}
      HOSTS: ${{ matrix.machine.hosts }}
      SHARD: ${{ matrix.shard }}
      PURPOSE: ${{ inputs.purpose }}
      HEADLINE: ${{ inputs.headline }}
      EDITS_APPROVED: ${{ inputs.edits-approved }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          # By commit: a branch could have moved since it was approved.
          ref: ${{ github.event.pull_request.head.sha || github.sha }}
          # A fork's commit gets here only when a maintainer has labelled it.
          allow-unsafe-pr-checkout: ${{ inputs.purpose == 'pull-request' }} # zizmor: ignore[unsafe-checkout]
          fetch-depth: 0
          persist-credentials: false
      - name: Merge with main
        if: inputs.purpose == 'pull-request'
        run: git -c user.name=hwbench -c user.email=hwbench@localhost merge --no-edit "$GITHUB_SHA"
      - name: Install
        timeout-minutes: 40
        run: |
          python3 -m venv "$RUNNER_TEMP/tox"
          "$RUNNER_TEMP/tox/bin/pip" install --quiet 'tox>=4.30,<5'
          "$RUNNER_TEMP/tox/bin/tox" run -e "$DEVICE" --notest
      - name: Run the benchmarks
        timeout-minutes: 360 # GitHub allows a step no more.
        run: |
          machine=("--hw-require=${COUNT}x$DEVICE")
          if [[ -n $PRICE ]]; then machine+=("--hw-price=$PRICE/$COUNT"); fi
          if [[ -n $HOSTS ]]; then machine+=("--hw-hosts=$HOSTS"); fi
          out="$RUNNER_TEMP/results/$DEVICE-${SHARD%/*}"
          case "$PURPOSE" in
            pull-request) mode=(--compare-baseline --hw-profile=pr "--hw-baseline-ref=$GITHUB_SHA") ;;
            nightly) mode=(--compare-baseline --hw-profile=nightly --hw-total-budget=3600) ;;
            baselines) mode=(--save-baseline "--baseline-dir=$out/baselines") ;;
            *) echo "unknown purpose" >&2; exit 4 ;;
          esac
          if [[ $EDITS_APPROVED == true ]]; then mode+=(--hw-approve-edits); fi
          marks=$DEVICE
          if [[ $HEADLINE == true ]]; then marks+=" and headline"; fi
          cases=(-m "$marks" -n "$((COUNT < 8 ? COUNT : 8))" "${machine[@]}")
          if [[ $SHARD != 1/1 ]]; then cases+=("--hw-shard=$SHARD"); fi

          mkdir -p "$out"
          run=("$RUNNER_TEMP/tox/bin/tox" run -e "$DEVICE" -- "${cases[@]}")
          # pytest stops itself in time to write its reports, even during a compilation.
          limit=$((340 * 60))
          if [[ $DEVICE == trn* ]]; then
            # The budget gives it the nightly order. A case that fails here is reported below.
            "${run[@]}" --hw-precompile "--hw-total-budget=$((limit / 2))" \
              "--hw-time-limit=$((limit / 2))" || true
          fi
          status=0
          "${run[@]}" "${mode[@]}" "--hw-time-limit=$((limit - SECONDS))" \
            "--hw-json=$out/results.json" \
            "--hw-markdown=$out/report.md" "--hw-html=$out/report.html" || status=$?
          if [[ -f $out/report.md ]]; then cat "$out/report.md" >> "$GITHUB_STEP_SUMMARY"; fi
          exit "$status"
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        if: ${{ always() }}
        with:
          name: results-${{ matrix.machine.device }}-${{ strategy.job-index }}
          # It holds one folder, named for this job, so that artifacts can be merged.
          path: ${{ runner.temp }}/results
          overwrite: true
