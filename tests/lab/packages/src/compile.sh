#!/bin/sh
# compile.sh VERSION: one driver version's libraries, nvidia-smi and modules, in the current directory.
set -eu
src=$(dirname "$0") version=$1
cc="gcc -Wall -Werror -D_GNU_SOURCE -DVERSION=\"$version\""
$cc -shared -fPIC -Wl,-soname,libnvidia-ml.so.1 -o "libnvidia-ml.so.$version" "$src/nvml.c"
$cc -shared -fPIC -Wl,-soname,libcuda.so.1 -o "libcuda.so.$version" "$src/cuda.c"
$cc -o nvidia-smi "$src/smi.c" "libnvidia-ml.so.$version"
for module in nvidia nvidia-uvm nvidia-modeset; do
    name=-DNAME=\"$(echo $module | tr - _)\"
    $cc "$name" -DLICENSE='"Dual MIT/GPL"' -DKERNEL="\"$(uname -r)\"" -c -o open-$module.ko "$src/module.c"
    $cc "$name" -DLICENSE='"NVIDIA"' -DKERNEL="\"$(uname -r)\"" -c -o proprietary-$module.ko "$src/module.c"
done
