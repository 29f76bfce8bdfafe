#!/bin/sh
# inside.sh LOWER UPPER CHECKOUT RECIPE: run a recipe in the LOWER layers, keeping its changes in UPPER.
# The caller gives it private mount and pid namespaces.
set -eu
lower=$1 upper=$2 checkout=$3 recipe=$4
root=$upper.root
mkdir "$root" "$upper.work"
mount -t overlay overlay -o "lowerdir=$lower,upperdir=$upper,workdir=$upper.work" "$root"
mount -t proc -o ro proc "$root/proc"
for dir in dev run tmp; do mount -t tmpfs tmpfs "$root/$dir"; done
mknod -m 666 "$root/dev/null" c 1 3
mknod -m 666 "$root/dev/urandom" c 1 9
ln -s /proc/self/fd "$root/dev/fd"
cp -r "$checkout/tests/lab" "$checkout/requirements" "$root/tmp"
chmod -R u=rwX,go=rX "$root/tmp/lab"
find "$root/tmp/lab" -name __pycache__ -prune -exec rm -r {} +

# pip and apt reach their indexes as this machine does.
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | grep -m1 '^http' || true)
cp "${PIP_CERT:-/etc/ssl/certs/ca-certificates.crt}" "$root/tmp/ca.crt"
cp /etc/resolv.conf "$root/tmp"
mount --bind "$root/tmp/resolv.conf" "$root/etc/resolv.conf"
exec env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/tmp LANG=C.UTF-8 PIP_CERT=/tmp/ca.crt \
    MIRROR="${NODEAGENT_LAB_MIRROR:-${mirror:-http://deb.debian.org/debian}}" \
    $(env | grep -iE '^(https?_proxy|no_proxy|pip_index_url)=') \
    chroot "$root" sh -eu "/tmp/lab/recipes/$recipe"
