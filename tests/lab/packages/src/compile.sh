#!/bin/sh
# compile.sh VERSION: one driver version's libraries, nvidia-smi and modules, in the current directory.
set -eu
src=$(dirname "$0") version=$1
cc="gcc -Wall -Werror -D_GNU_SOURCE -DVERSION=\"$version\""
mkdir libraries
$cc -shared -fPIC -Wl,-soname,libnvidia-ml.so.1 -o "libraries/libnvidia-ml.so.$version" "$src/nvml.c"
$cc -shared -fPIC -Wl,-soname,libcuda.so.1 -o "libraries/libcuda.so.$version" "$src/cuda.c"
ldconfig -n libraries
$cc -o nvidia-smi "$src/smi.c" "libraries/libnvidia-ml.so.$version"

modules() { # FLAVOUR LICENSE NAME...
    flavour=$1 license=$2
    shift 2
    mkdir "$flavour"
    for module; do
        $cc -DNAME="\"$(echo "$module" | tr - _)\"" -DLICENSE="\"$license\"" -DFLAVOUR="\"$flavour\"" \
            -DKERNEL="\"$(uname -r)\"" -c -o "$flavour/$module.ko" "$src/module.c"
    done
}
for prefix in "" grid-; do
    modules ${prefix}open "Dual MIT/GPL" nvidia nvidia-uvm nvidia-modeset
    modules ${prefix}proprietary NVIDIA nvidia nvidia-uvm nvidia-modeset
done
modules infiniband "Dual BSD/GPL" ib_umad mlx5_ib
