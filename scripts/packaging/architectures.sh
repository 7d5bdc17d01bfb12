# shellcheck shell=bash disable=SC2034
# The architectures of a release. To be sourced.

# OCI has the same names as Debian.
declare -A DEBIAN_ARCH=([x86_64]=amd64 [aarch64]=arm64)
declare -A ELF_MACHINE=([x86_64]=X86-64 [aarch64]=AArch64)
declare -A LOADER=([x86_64]=lib64/ld-linux-x86-64.so.2 [aarch64]=lib/ld-linux-aarch64.so.1)

# command_in ARCH ROOT: prints, quoted for bash, a command that runs that root's freshtls on this host.
command_in() {
    [[ $1 == "$(uname -m)" ]] || printf '%q ' "qemu-$1" -L "$2"
    printf '%q' "$2/usr/bin/freshtls"
}
