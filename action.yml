name: pipeloom validate
description: Checks that pipeline-parallel schedules are complete and cannot hang.

inputs:
  schedules:
    description: Files, glob patterns or schedule names, one on each line.
    required: true
  options:
    description: Further options of "pipeloom validate", separated by spaces.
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
      run: |
        shopt -s globstar
        read -r -d '' -a options <<<"$OPTIONS" || true
        # A pattern that matches nothing stays as it is, and fails as a missing file.
        IFS=$'\n'
        "$GITHUB_ACTION_PATH/tools/validate" --annotate "${options[@]}" -- $SCHEDULES
