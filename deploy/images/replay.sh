#!/usr/bin/env bash
# Builds a Debian-based Dockerfile with no image registry, on a base made here, and draws with it.
# Usage, as root: replay.sh cuda|rocm|vulkan OUT.png [FLAGS OF `podman build`]
set -euo pipefail
name=${1:?name an image} picture=${2:?name a PNG file to write}
shift 2
checkout=$(realpath "$(dirname "$0")/../..")
dockerfile=$checkout/Dockerfile.$name
base=localhost/latentd-base image=localhost/latentd-replay:$name

read -r version suite < <(sed -En 's/^ARG BASE=python:(3\.[0-9]+)\.[0-9]+-slim-/\1 /p' "$dockerfile") ||
    { echo "$dockerfile is not based on a python image" >&2; exit 1; }

# The official image is a minimal Debian with CPython in /usr/local, and so is this one.
make_base() (
    prefix=$("${PYTHON:-python$version}" -c 'import sys; print(sys.base_prefix)')
    [[ $prefix != /usr && -x $prefix/bin/python$version ]] ||
        { echo "set PYTHON to a CPython $version with a prefix of its own, like pyenv's" >&2; exit 1; }
    root=$(mktemp -d)
    trap 'rm -rf --one-file-system "$root"' EXIT
    chmod 755 "$root"
    debootstrap --variant=minbase \
        --include=ca-certificates,libffi8,libreadline8t64,libsqlite3-0,netbase "$suite" "$root"
    tar -C "$prefix" -c --exclude=site-packages --exclude=test "bin/python$version" include lib |
        tar -C "$root/usr/local" -x
    ln -s "python$version" "$root/usr/local/bin/python"
    chroot "$root" ldconfig
    cp /etc/ssl/certs/ca-certificates.crt "$root/etc/ssl/certs" # a mirror may have its own authority
    tar -C "$root" -c --exclude='*.deb' . |
        podman import --change 'ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin' - "$base:$version-$suite"
)

podman image exists "$base:$version-$suite" || make_base
# The OCI format has no HEALTHCHECK.
podman build --format docker --network host --build-arg "BASE=$base:$version-$suite" \
    --file "$dockerfile" --tag "$image" "$@" "$checkout"

device=cpu
[[ $name != vulkan ]] || device=vulkan:0
ENGINE=podman "$checkout/deploy/images/smoke.sh" "$image" "$picture" --device "${DEVICE:-$device}"
