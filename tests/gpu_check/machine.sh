#!/bin/sh
# machine.sh NVCC: describes the system, the GPU, the driver and the compilers.
exec 2>&1
sed -n 's/^PRETTY_NAME="\(.*\)"/\1/p' /etc/os-release
echo "$(uname -srm), $(getconf GNU_LIBC_VERSION), $(nproc) cores, user $(id -u)"
dmesg 2>/dev/null | grep -m 1 -o gVisor
grep -m 1 '^model name' /proc/cpuinfo
g++ --version | sed 1q
"$1" --version | grep release
nvidia-smi --format=csv --query-gpu=name,compute_cap,memory.total,driver_version,compute_mode &&
  nvidia-smi | grep -o 'CUDA Version: [0-9.]*'
