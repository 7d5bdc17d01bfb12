name: CI
on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
permissions:
  contents: read
jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
      - run: rustup toolchain install 1.95 --component clippy,rustfmt && rustup default 1.95
      - run: .ci/run
        shell: bash -el {0}
  release:
    if: github.ref_type == 'tag'
    needs: ci
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
      - run: rustup toolchain install 1.95 && rustup default 1.95
      - run: scripts/package
        shell: bash -el {0}
      - run: sudo dpkg --install target/dist/*.deb && freshtls demo
      - run: gh release create "$GITHUB_REF_NAME" target/dist/* --draft --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
