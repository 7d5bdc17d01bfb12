# shellcheck shell=bash
# Installs what the tests, the benchmarks and CI need, unless it is there. To be sourced.

export FRESHTLS_SERVERS="${FRESHTLS_SERVERS:-${XDG_CACHE_HOME:-$HOME/.cache}/freshtls}"
export PATH="$PATH:/usr/sbin"
SERVERS=(consul=1.7.3 nomad=1.11.3 vault=2.0.1)

# from_debian PROGRAM:PACKAGE...
# Debian starts a server's service when it installs it; you may want to disable that afterwards.
from_debian() {
    local pair packages=()
    for pair in "$@"; do
        command -v "${pair%:*}" >/dev/null || packages+=("${pair#*:}")
    done
    [[ ${#packages[@]} -gt 0 ]] || return 0
    echo "Installing ${packages[*]}" >&2
    local sudo=
    [[ $(id -u) == 0 ]] || sudo=sudo
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${packages[@]}"
}

# from_conda PREFIX PROGRAM=VERSION...
from_conda() {
    local prefix="$FRESHTLS_SERVERS/$1" package missing=
    shift
    for package in "$@"; do
        [[ -x "$prefix/bin/${package%%=*}" ]] || missing=yes
    done
    [[ -n "$missing" ]] || return 0
    if ! command -v micromamba >/dev/null; then
        echo "micromamba is needed to install $* from conda-forge." >&2
        echo "Get it from https://mamba.readthedocs.io, or put those programs in $prefix/bin." >&2
        exit 1
    fi
    echo "Installing $* in $prefix" >&2
    micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "$@"
}
