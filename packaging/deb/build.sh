#!/bin/sh
# build.sh TREE DIR VERSION RELEASE
set -eu
tree=$1 out=$2 version=$3-$4 here=$(dirname "$0")
"$here/../need.sh" dpkg-deb:dpkg
umask 022
arch=$(dpkg --print-architecture)
root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
cp -a "$tree/." "$root"

docs=$root/usr/share/doc/nodeagent
mv "$root/usr/share/licenses/nodeagent/bundled" "$docs/licenses"
rm -r "$root/usr/share/licenses"
mv "$root/usr/share/zsh/site-functions" "$root/usr/share/zsh/vendor-completions"
install -m 644 "$here/copyright" "$docs"
install -D -m 644 "$here/lintian-overrides" "$root/usr/share/lintian/overrides/nodeagent"
mkdir -p "$root/etc/nodeagent/config.d" "$root/DEBIAN"
{
    printf 'nodeagent (%s) stable; urgency=medium\n\n  * Release %s.\n\n' "$version" "$3"
    printf ' -- %s  %s\n' "$MAINTAINER" "$(date -uRd "@$SOURCE_DATE_EPOCH")"
} | gzip -9n > "$docs/changelog.Debian.gz"

{
    printf 'Version: %s\nArchitecture: %s\nMaintainer: %s\n' "$version" "$arch" "$MAINTAINER"
    printf 'Installed-Size: %s\n' "$(du -sk --apparent-size "$root" | cut -f1)"
    cat "$here/control"
    sed 's/^/ /' "$here/../description"
} > "$root/DEBIAN/control"
install -m 755 "$here/postinst" "$here/prerm" "$here/postrm" "$root/DEBIAN"
(cd "$root" && find usr -type f -print0 | sort -z | xargs -0 md5sum > DEBIAN/md5sums)
dpkg-deb --root-owner-group -Zxz -z2 --build "$root" "$out/nodeagent_${version}_$arch.deb"
