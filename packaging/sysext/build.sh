#!/bin/sh
# build.sh TREE DIR VERSION
set -eu
"$(dirname "$0")/../need.sh" mksquashfs:squashfs-tools
umask 022
root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
cp -a "$1/." "$root"
mkdir "$root/usr/lib/extension-release.d"
# The tree brings all that it needs but glibc and libsystemd, so it suits any OS, and outlives an OS update.
printf 'ID=_any\nARCHITECTURE=%s\nSYSEXT_ID=nodeagent\nSYSEXT_VERSION_ID=%s\n' \
    "$(uname -m | sed 's/_/-/; s/aarch64/arm64/')" "$3" > "$root/usr/lib/extension-release.d/extension-release.nodeagent"
# An image whose name is not that of its release file fails every refresh, so the name has no version.
# gzip is the one compression that every kernel with squashfs can read.
mksquashfs "$root" "$2/nodeagent.raw" -noappend -all-root -no-xattrs -comp gzip -quiet -no-progress
