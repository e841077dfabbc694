name: pipeloom validate
description: Checks that pipeline-parallel schedules cannot hang, and are no slower or larger.

inputs:
  schedules:
    description: >-
      Files, glob patterns or schedule names, one on each line. The default is all that
      .pipeloom.json names.
    default: ""
  options:
    description: Further options of "pipeloom validate", separated by spaces.
    default: ""
  baseline:
    description: >-
      A revision or a folder to hold step and memory against, or "none". The default is a pull
      request's base branch.
    default: ""

runs:
  using: composite
  steps:
    - name: Install what the build needs
      shell: bash
      run: |
        if [[ -n ${PIPELOOM:-} ]] || command -v pipeloom >/dev/null; then exit 0; fi
        as_root=()
        if [[ $EUID -ne 0 ]]; then as_root=(sudo); fi
        "${as_root[@]}" apt-get update -qq
        "${as_root[@]}" apt-get install -qq --yes --no-install-recommends g++ make cmake \
          libabsl-dev libprotobuf-dev protobuf-compiler libcli11-dev nlohmann-json3-dev \
          rapidjson-dev

    - name: Validate
      shell: bash
      # Inputs arrive through the environment, so that none is run as code.
      env:
        SCHEDULES: ${{ inputs.schedules }}
        OPTIONS: ${{ inputs.options }}
        BASELINE: ${{ inputs.baseline }}
      run: |
        shopt -s globstar
        read -r -d '' -a options <<<"${OPTIONS:-}" || true
        baseline=${BASELINE:-}
        [[ " ${options[*]}" != *" --baseline"* ]] || baseline=none
        if [[ -z $baseline && -n ${GITHUB_BASE_REF:-} ]]; then
          # A checkout holds the merge commit alone, unless it was asked for more.
          baseline=origin/$GITHUB_BASE_REF
          if ! git show-ref --quiet --verify "refs/remotes/$baseline"; then
            depth=()
            [[ $(git rev-parse --is-shallow-repository) != true ]] || depth=(--depth=1)
            git fetch --quiet --no-tags "${depth[@]}" origin \
              "+refs/heads/$GITHUB_BASE_REF:refs/remotes/$baseline" ||
              baseline=refs/heads/$GITHUB_BASE_REF
          fi
        fi
        [[ -z $baseline || $baseline == none ]] || options+=("--baseline=$baseline")
        [[ -z ${GITHUB_STEP_SUMMARY:-} ]] || options+=("--summary=$GITHUB_STEP_SUMMARY")
        # A pattern that matches nothing stays as it is, and fails as a missing file.
        IFS=$'\n'
        "$GITHUB_ACTION_PATH/tools/validate" --annotate "${options[@]}" ${SCHEDULES:+--} $SCHEDULES
