#!/bin/sh
# disk.sh LAYERS DIR: DIR/root.ext4 from these layers, with the kernel and the initramfs beside it.
# The caller gives it a private mount namespace.
set -eu
root=$2.root
mkdir "$root" "$2.empty"
# An overlay with no upper directory needs two lower ones.
mount -t overlay overlay -o "lowerdir=$1:$2.empty" "$root"
cp "$root"/boot/vmlinuz-* "$2/kernel"
cp "$root"/boot/initrd.img-* "$2/initramfs"
mke2fs -q -t ext4 -O ^has_journal -d "$root" "$2/root.ext4" 6G
