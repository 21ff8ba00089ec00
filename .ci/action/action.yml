name: mlb
description: Install mlb, allow its sandbox, and run it with the results of earlier runs
inputs:
  run:
    description: The arguments for mlb, separated by spaces or line breaks. Quote one that has a space. If empty, mlb is only installed.
    default: realise --locked --push
  remote:
    description: A remote such as s3://team/cache, or `none` for those of the recipe. By default it is $MLB_REMOTES, or else a folder in GitHub's cache.
    default: ""
  max-size:
    description: The most that the folder in GitHub's cache may hold.
    default: 5G
  tarball:
    description: The URL of a release's tarball, or its path from the workspace. By default, mlb is compiled from this action's commit, and kept in GitHub's cache.
    default: ""
  sha256:
    description: The digest that the tarball must have.
    default: ""
  working-directory:
    description: The folder to run mlb in.
    default: .
runs:
  using: composite
  steps:
    - id: plan
      shell: bash
      env:
        REMOTE: ${{ inputs.remote }}
      run: |
        cd "$GITHUB_ACTION_PATH/../.."
        sources=$({ getconf GNU_LIBC_VERSION; find Cargo.* cli core docs/*.json fetchers store -type f -exec sha256sum {} +; } | LC_ALL=C sort | sha256sum)
        echo "sources=${sources:0:32}" >> "$GITHUB_OUTPUT"
        [ -n "$REMOTE${MLB_REMOTES-}" ] || echo "folder=$RUNNER_TEMP/mlb-remote" >> "$GITHUB_OUTPUT"

    - id: compiled
      if: inputs.tarball == ''
      uses: actions/cache/restore@v4
      with:
        path: ${{ runner.temp }}/mlb-program
        key: mlb-program-${{ runner.arch }}-${{ steps.plan.outputs.sources }}
    - shell: bash
      env:
        TARBALL: ${{ inputs.tarball }}
        SHA256: ${{ inputs.sha256 }}
      run: |
        prefix=$RUNNER_TEMP/mlb-program
        if [ -n "$TARBALL" ]; then
          if [[ $TARBALL = *://* ]]; then
            curl --fail --silent --show-error --location --retry 3 --output "$prefix.tar.gz" --url "$TARBALL"
            TARBALL=$prefix.tar.gz
          fi
          found=$(sha256sum < "$TARBALL")
          if [ -n "$SHA256" ] && [ "${found:0:64}" != "${SHA256,,}" ]; then
            echo "the tarball has the sha256 ${found:0:64}; correct the input tarball or sha256" >&2
            exit 1
          fi
          mkdir -p "$prefix"
          tar -xz --strip-components 1 -C "$prefix" < "$TARBALL"
        elif ! "$prefix/bin/mlb" --version 2> /dev/null; then
          # In the workspace, the user's rust-toolchain.toml would choose the compiler.
          cd "$GITHUB_ACTION_PATH/../.."
          cargo install --locked --force --path cli --root "$prefix" --target-dir "$prefix.target"
        fi
        echo "$prefix/bin" >> "$GITHUB_PATH"
        # Ubuntu 24.04 denies the namespaces of mlb's sandbox. Without sudo, steps run unconfined.
        setting=kernel.apparmor_restrict_unprivileged_userns
        if [ "$(sysctl -n "$setting" 2> /dev/null)" = 1 ]; then sudo -n sysctl "$setting=0" || :; fi
    - if: inputs.tarball == '' && steps.compiled.outputs.cache-hit != 'true'
      uses: actions/cache/save@v4
      with:
        path: ${{ runner.temp }}/mlb-program
        key: ${{ steps.compiled.outputs.cache-primary-key }}

    - id: restored
      if: inputs.run != '' && steps.plan.outputs.folder != ''
      uses: actions/cache/restore@v4
      with:
        path: ${{ steps.plan.outputs.folder }}
        key: mlb-remote-${{ runner.arch }}-${{ github.job }}-${{ strategy.job-index }}-
        restore-keys: mlb-remote-${{ runner.arch }}-
    - if: inputs.run != ''
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        ARGUMENTS: ${{ inputs.run }}
        REMOTE: ${{ inputs.remote || steps.plan.outputs.folder }}
      # With exec, a cancelled job's signal reaches mlb, which then saves the compile caches.
      run: |
        xargs printf '%s\0' <<< "$ARGUMENTS" > "$RUNNER_TEMP/mlb-arguments"
        mapfile -d '' arguments < "$RUNNER_TEMP/mlb-arguments"
        if [ -n "$REMOTE" ] && [ "$REMOTE" != none ]; then export MLB_REMOTES=$REMOTE; fi
        exec mlb "${arguments[@]}"

    # What a failed run has built is kept too. An entry of GitHub's cache never changes, so its key names its content.
    - id: trimmed
      if: always() && steps.restored.outcome == 'success'
      shell: bash
      env:
        FOLDER: ${{ steps.plan.outputs.folder }}
        MAX_SIZE: ${{ inputs.max-size }}
      run: |
        [ -e "$FOLDER/.mlb-remote" ] || exit 0
        mlb cache gc --remote "$FOLDER" --max-size "$MAX_SIZE" --sources --grace 1s
        content=$(find "$FOLDER/v1" -type f \( -path '*/results/*' -o -path '*/packs/*' -o -path '*/entries/*' \) -printf '%P %s\n' | LC_ALL=C sort | sha256sum)
        echo "content=${content:0:32}" >> "$GITHUB_OUTPUT"
    - if: always() && steps.trimmed.outputs.content != '' && !endsWith(steps.restored.outputs.cache-matched-key, steps.trimmed.outputs.content)
      uses: actions/cache/save@v4
      with:
        path: ${{ steps.plan.outputs.folder }}
        key: ${{ steps.restored.outputs.cache-primary-key }}${{ steps.trimmed.outputs.content }}
