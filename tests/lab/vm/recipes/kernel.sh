# What a container does without: Debian's kernel with its headers, udev and an initramfs. And a registry.
export DEBIAN_FRONTEND=noninteractive
install="apt-get install --quiet --yes --no-install-recommends"
echo "deb $MIRROR trixie main contrib non-free non-free-firmware" > /etc/apt/sources.list
apt-get update --quiet
$install initramfs-tools zstd udev make squashfs-tools docker-registry oras

# Only what finds the root disk, which keeps both the build and an emulated boot short.
echo MODULES=list > /etc/initramfs-tools/conf.d/lab
printf '%s\n' virtio_pci virtio_blk ext4 crc32c_generic >> /etc/initramfs-tools/modules
$install linux-image-amd64 linux-headers-amd64
apt-get clean
systemctl disable docker-registry.service containerd.service
