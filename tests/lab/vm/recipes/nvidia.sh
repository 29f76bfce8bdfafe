# Debian's real NVIDIA packages and all that they need, in a signed repository at /srv/nvidia.
mkdir -p /srv/nvidia
apt-get update --quiet
apt-get install --quiet --yes --no-install-recommends --download-only $(cat /tmp/lab/vm/debian-packages)
mv /var/cache/apt/archives/*.deb /srv/nvidia
: > /etc/apt/sources.list
rm -rf /var/lib/apt/lists/*

cd /srv/nvidia
module=$(echo nvidia-open-kernel-dkms_*.deb)
dpkg-deb --raw-extract "$module" /tmp/module
source=$(echo /tmp/module/usr/src/*)
# Debian's module no longer compiles for Debian's kernel, where this function has gained an argument.
sed -i 's/\(pci_resize_resource(.*, requested_size\))/\1, 0)/' "$source/nvidia/nv-pci.c"
# The agent loads neither nvidia-drm nor nvidia-peermem, and leaving them out saves minutes.
sed -i '/\[[24]\]=/d; s/\[3\]=/[2]=/; s/env NV_VERBOSE=1/env NV_EXCLUDE_KERNEL_MODULES=nvidia-drm\\ nvidia-peermem/' \
    "$source/dkms.conf"
dpkg-deb -Zgzip -z1 --build /tmp/module "$module"

gpg --batch --passphrase= --quick-generate-key lab rsa2048 sign never
gpg --armor --export lab > key.asc
gpg --with-colons --list-keys lab | awk -F: '$1 == "fpr" { print $10; exit }' > fingerprint
apt-ftparchive packages . > Packages
apt-ftparchive release . | gpg --clearsign > /tmp/InRelease
mv /tmp/InRelease .

# A lab guest counts as booted once this exists.
echo 'f /run/lab/booted' > /etc/tmpfiles.d/lab.conf
