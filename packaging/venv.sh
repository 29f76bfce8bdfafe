#!/bin/sh
# Builds .venv from the lock files, first installing what pystemd needs to compile.
set -eu
python=${PYTHON:-python3}

"$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
    echo "nodeagent needs Python 3.11 or later; name one with: make PYTHON=python3.11" >&2
    exit 1
}

has_headers='import ensurepip, os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")'
if ! { command -v gcc && pkg-config --exists libsystemd && "$python" -c "$has_headers"; } >/dev/null 2>&1; then
    packages="gcc libc6-dev pkg-config libsystemd-dev python3-dev python3-venv"
    if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
        echo "pystemd is compiled here; install these packages or their equivalents: $packages" >&2
        exit 1
    fi
    apt="flock /run/lock/nodeagent-apt.lock apt-get" # The lab may be installing its tools.
    # One unreachable third-party source fails the update; the install says whether that mattered.
    $apt update -q || true
    # shellcheck disable=SC2086
    DEBIAN_FRONTEND=noninteractive $apt install -qy --no-install-recommends $packages
fi

"$python" -m venv .venv
.venv/bin/pip install -q --require-hashes -r requirements/runtime.txt -r requirements/dev.txt
.venv/bin/pip install -q --no-deps --no-build-isolation -e .
