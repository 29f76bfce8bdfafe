#!/bin/sh
# need.sh PROGRAM:PACKAGE...: installs the Debian package of each program that is missing.
set -eu
packages=
for pair; do
    command -v "${pair%%:*}" > /dev/null || packages="$packages ${pair#*:}"
done
[ -n "$packages" ] || exit 0
if [ "$(id -u)" != 0 ] || ! command -v apt-get > /dev/null; then
    echo "Install these packages, or their equivalents:$packages" >&2
    exit 1
fi
exec 9> /run/lock/nodeagent-apt.lock && flock 9 # An update fails at once beside another.
# One unreachable third-party source fails the update; the install says whether that mattered.
apt-get update -q > /dev/null || true
# shellcheck disable=SC2086
DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends -oDPkg::Lock::Timeout=300 $packages >&2
