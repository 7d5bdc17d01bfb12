name: CI
on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  # An advisory can appear while the code stands still.
  schedule:
    - cron: "17 5 * * 1"
permissions:
  contents: read
defaults:
  run:
    # micromamba is set up in the login profile.
    shell: bash -el -o pipefail {0}
jobs:
  ci:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
      - run: rustup toolchain install 1.95 --component clippy,rustfmt && rustup default 1.95
      - run: .ci/run
  advisories:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
      - run: rustup toolchain install 1.95 && rustup default 1.95
      - run: |
          source scripts/install.sh
          from_conda deny cargo-deny=0.19.0
          "$FRESHTLS_SERVERS/deny/bin/cargo-deny" --locked check advisories
  semver:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
          fetch-depth: 0
      - uses: obi1kenobi/cargo-semver-checks-action@v2
        with:
          # The latest release. The versions in the two Cargo.toml files say what may break.
          baseline-rev: 4b3d5d6888e890609a820595ee6c0cd8f33c3a05
          feature-group: all-features
  package:
    if: github.ref_type == 'tag'
    runs-on: ubuntu-24.04
    # The image's libraries come from apt, and Debian's sources have both architectures.
    container: debian:12
    timeout-minutes: 90
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends bzip2 ca-certificates curl git xz-utils
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
      - uses: dtolnay/rust-toolchain@1.95.0
      # Debian's login profile would reset the PATH that those two have set.
      - shell: bash
        run: |
          scripts/package
          scripts/check-packages
          dpkg --install target/dist/freshtls_*_amd64.deb
          freshtls demo
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: target/dist
          if-no-files-found: error
  # Apart from the build, so that no dependency's build script runs beside a token that can write.
  release:
    needs: [ci, advisories, semver, package]
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
      - run: gh release create "$GITHUB_REF_NAME" freshtls* SHA256SUMS --draft --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
