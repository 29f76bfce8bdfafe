#!/bin/sh
# base.sh DIR: Debian 13, with what a node runs and what the other layers need to build themselves.
set -eu
packages="systemd systemd-sysv dbus kmod iproute2 procps ca-certificates containerd runc
    python3 python3-grpcio python3-yaml python3-venv python3-dev libsystemd-dev pkgconf gcc libc6-dev
    apt-utils gpg gpg-agent openssl busybox-static git rpm"

# Where this machine is Debian, its own mirror is the one that is known to be reachable.
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | grep -m1 '^http' || true)

mmdebstrap --mode=root --variant=apt --keyring=/usr/share/keyrings/debian-archive-keyring.gpg \
    --include="$(echo $packages)" --dpkgopt=force-unsafe-io \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/man/*' \
    --dpkgopt='path-exclude=/usr/share/locale/*' \
    trixie "$1" "deb ${NODEAGENT_LAB_MIRROR:-${mirror:-http://deb.debian.org/debian}} trixie main"

# A guest gets its own /dev, and nothing that describes this machine.
rm -rf "$1"/dev/* "$1"/etc/apt/sources.list "$1"/etc/hostname "$1"/etc/resolv.conf
touch "$1"/etc/resolv.conf

# The stand-ins get a Python of their own, so that a guest can do without the system's.
python=$1/usr/lib/lab/python
mkdir -p "$python/bin" "$python/lib"
cp -L "$1/usr/bin/python3" "$python/bin"
cp -a "$1"/usr/lib/python3* "$python/lib"
