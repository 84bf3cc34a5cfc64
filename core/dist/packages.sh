# What building, testing and linting need, and how to install it. ./dev sources this file.
# Debian's packages go on the system, and everything else goes under $TOOLS.
# shellcheck shell=bash

TOOLS=${KILN_DEV_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/kiln-dev}
BUILD_PACKAGES=(g++ make pkg-config luajit libluajit-5.1-dev libuv1-dev liblmdb-dev libxxhash-dev
  libcurl4-openssl-dev libzstd-dev libssl-dev libarchive-dev
  lua-argparse lua-dkjson)
TEST_PACKAGES=(clang libomp-dev libcmocka-dev lua-busted lua-posix libdlpack-dev gfortran ccache strace
  gdb libopenblas0 liblua5.4-dev libjemalloc2 cmake luarocks man-db zsh fish squashfs-tools erofs-utils
  llvm elfutils patchelf tcc ninja-build)
REMOTE_PACKAGES=(redis-tools protobuf-compiler zstd openssl ca-certificates distcc)
LINT_PACKAGES=(clang-format clang-tidy lua-check shellcheck)
GPU_PACKAGES=(hipcc libamdhip64-dev pocl-opencl-icd ocl-icd-opencl-dev)
CUDA_WHEELS='cuda-toolkit[nvcc,nvvm,crt,nvrtc,cudart,cccl]==13.0.*'
MATH_HEADERS=('libcublas-dev=13.1.0' 'libcurand-dev=10.4.0')
CUTLASS_WHEEL=nvidia-cutlass==4.2.0.0
TRITON_WHEELS=(triton numpy)
OLDEST_TRITON_WHEELS=('triton==3.6.*' numpy)
KERNEL_WHEELS=('liger-kernel==0.8.7' 'fla-core==0.6.2')
CUTEDSL_WHEELS=('nvidia-cutlass-dsl==4.9.*' 'nvidia-cutlass-operators==0.3.*')
PALLAS_WHEELS=(jax absl-py flatbuffers)
HALIDE_PACKAGES=(libhalide14-0-dev python3-halide)
HALIDE_WHEELS=(halide numpy)
PYTHON_WHEELS=(numpy pytest hatchling)
JUPYTER_WHEELS=(ipykernel)
TORCH_PACKAGES=(pytorch-cpu=2.14 numpy pytest)
PYPI_TORCH_WHEELS=(numpy pytest timm transformers)
MODEL_WHEELS=('torchvision==0.29.*' timm transformers)
BUILD_HOST_WHEELS=(meson 'apache-tvm-ffi==0.1.*' click einops nvidia-ml-py requests tabulate tqdm)
FLASHINFER_WHEEL='flashinfer-python==0.7.*'
LAUNCHERS=(ccache sccache)
NGINX_LUA_PACKAGES=(libnginx-mod-http-lua libnginx-mod-http-ndk lua-resty-core lua-resty-lrucache)
DIST_PACKAGES=(cmake dpkg-dev unzip libnghttp2-dev)
DIST_WHEELS=('auditwheel>=6.5' hatchling patchelf)
DIST_SOURCES=(core lua plugins docs dev premake4.lua premake5.lua pyproject.toml LICENSE)
OLD_GLIBC_PACKAGES=(sysroot_linux-64=2.28 libgcc libstdcxx)
LINT_TOOLS=(stylua lua-language-server ruff mypy)

say() { echo "dev: $*" >&2; }

# newest FILE...: prints the file that was written last.
newest() {
  local file found=$1
  for file in "$@"; do
    [ ! "$file" -nt "$found" ] || found=$file
  done
  echo "$found"
}

as_root() {
  if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# need_packages PACKAGE...: installs the Debian packages that are missing. With
# KILN_DEV_INSTALL=never it names them and fails instead.
need_packages() {
  local missing=() installed package
  if ! command -v apt-get >/dev/null; then
    say "this is not Debian or Ubuntu; assuming that the likes of these are installed: $*"
    return
  fi
  installed=$(dpkg-query -W -f '${Status} ${Package};' "$@" 2>/dev/null || true)
  for package in "$@"; do
    [[ $installed = *"ok installed $package;"* ]] || missing+=("$package")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  [ "${KILN_DEV_INSTALL:-}" != never ] || { say "first install ${missing[*]}"; return 1; }
  say "installing ${missing[*]}"
  as_root apt-get update -qq
  as_root env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# offered PACKAGE...: prints those of the packages that this release of Debian has.
offered() {
  local package
  for package in "$@"; do
    [ -z "$(apt-cache show "$package" 2>/dev/null)" ] || echo "$package"
  done
}

# need_offered PACKAGE...: installs packages that only some releases have.
need_offered() {
  local packages
  mapfile -t packages < <(offered "$@")
  [ ${#packages[@]} = 0 ] || need_packages "${packages[@]}"
}

# need_conda NAME PACKAGE...: installs tools that Debian lacks from conda-forge into $TOOLS/NAME.
need_conda() {
  local prefix=$TOOLS/$1
  shift
  [ "$(cat "$prefix/wanted" 2>/dev/null)" != "$*" ] || return 0
  command -v micromamba >/dev/null || { say "install micromamba, to get: $*"; return 1; }
  say "installing $* in $prefix"
  micromamba create -y -q -p "$prefix" -c conda-forge "$@" >/dev/null
  echo "$*" >"$prefix/wanted"
}

# need_wheels NAME PIP-ARGUMENT...: installs a vendor's wheels from PyPI into $TOOLS/NAME.
need_wheels() {
  local prefix=$TOOLS/$1
  shift
  [ "$(cat "$prefix/wanted" 2>/dev/null)" != "$*" ] || return 0
  python3 -m pip --version >/dev/null 2>&1 || need_packages python3-pip
  say "installing ${*: -1} in $prefix"
  python3 -m pip install -q --upgrade --only-binary :all: --target "$prefix" "$@"
  echo "$*" >"$prefix/wanted"
}

# need_python NAME WHEEL...: makes a virtual environment with the wheels in $TOOLS/NAME. If
# BASE_PYTHON is set, the environment also sees the packages of that Python.
need_python() {
  local prefix=$TOOLS/$1
  shift
  [ "$(cat "$prefix/wanted" 2>/dev/null)" != "$*" ] || return 0
  python3 -c 'import ensurepip' 2>/dev/null || need_packages python3-venv
  say "installing $* in $prefix"
  "${BASE_PYTHON:-python3}" -m venv --clear ${BASE_PYTHON:+--system-site-packages} "$prefix"
  "$prefix/bin/pip" install -q --disable-pip-version-check --only-binary :all: "$@"
  echo "$*" >"$prefix/wanted"
}

# need_pypi_torch [VERSION]: installs PyPI's newest PyTorch, or a release such as 2.11, with the
# libraries of pretrained models. Each takes 6 GB, so pip keeps no second copy in its cache.
need_pypi_torch() {
  PIP_NO_CACHE_DIR=1 need_python "pypi-torch${1:+-$1}" "torch${1:+==$1.*}" "${PYPI_TORCH_WHEELS[@]}"
}

# The benchmarks record the kernels of pretrained models with conda's PyTorch. The models' libraries
# go in an environment of their own, on top of it.
need_model_libraries() {
  need_conda torch "${TORCH_PACKAGES[@]}"
  BASE_PYTHON=$TOOLS/torch/bin/python need_python models "${MODEL_WHEELS[@]}"
}

# Two packages of real Triton kernels, with each Triton, on top of the PyTorch that the tests use.
need_real_kernels() {
  local BASE_PYTHON=$TOOLS/torch/bin/python
  need_conda torch "${TORCH_PACKAGES[@]}"
  need_python kernels "${TRITON_WHEELS[@]}" "${KERNEL_WHEELS[@]}"
  need_python kernels-3.6 "${OLDEST_TRITON_WHEELS[@]}" "${KERNEL_WHEELS[@]}"
}

# The builds that kiln-cc is tested under. FlashInfer comes without its dependencies, which include
# a CUDA build of PyTorch; those that it needs to compile are among the other wheels.
need_build_hosts() {
  need_conda torch "${TORCH_PACKAGES[@]}"
  BASE_PYTHON=$TOOLS/torch/bin/python need_python build-hosts "${BUILD_HOST_WHEELS[@]}"
  need_wheels flashinfer --no-deps --no-compile "$FLASHINFER_WHEEL"
  # FlashInfer includes these headers. Their wheels would bring 450 MB of libraries too.
  need_conda math-headers --no-deps "${MATH_HEADERS[@]}"
}

# Real projects, which are built by a plain makefile, by CMake and by configure.
need_projects() {
  local project
  for project in lua5.4 pugixml pcre2; do
    need_sources "$project" || say "the mirror lacks the sources of $project, whose tests will skip"
  done
}

# need_unpacked NAME PACKAGE...: unpacks Debian's packages in $TOOLS/NAME, and installs none.
need_unpacked() {
  local prefix=$TOOLS/$1 package
  shift
  [ "$(cat "$prefix/wanted" 2>/dev/null)" != "$*" ] && command -v apt-get >/dev/null || return 0
  say "unpacking $1 in $prefix"
  mkdir -p "$prefix"
  (cd "$prefix" && apt-get download -qq "$@" 2>/dev/null)
  for package in "$prefix"/*.deb; do dpkg -x "$package" "$prefix"; done
  echo "$*" >"$prefix/wanted"
}

# Installing nginx would start a web server.
need_nginx() {
  need_unpacked nginx nginx nginx-light
}

# These programs have event loops that kiln joins. On Debian 12, nginx's Lua module needs two more
# libraries, and installing them would replace the system's LuaJIT.
need_lua_hosts() {
  local libraries
  mapfile -t libraries < <(offered libluajit2-5.1-2 libpcre3)
  need_unpacked nginx-lua "${NGINX_LUA_PACKAGES[@]}" "${libraries[@]}"
  need_conda neovim nvim
}

# get_sources FOLDER ARGUMENT...: runs `apt-get source` in a folder. Few systems list any deb-src,
# so apt gets lists of its own, for the mirrors that the system uses.
get_sources() {
  local work=$1
  mkdir -p "$work/lists/partial"
  # shellcheck disable=SC2016  # These are apt's own variables.
  apt-get indextargets --no-release-info --format 'deb-src $(REPO_URI) $(RELEASE) main' \
    'Component: main' | grep -E '/(debian|debian-security|ubuntu|ubuntu-ports)/ ' |
    sort -u >"$work/sources.list"
  local apt=(apt-get -qq -o "Dir::Etc::SourceList=$work/sources.list" -o Dir::Etc::SourceParts=-
    -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work" -o "APT::Sandbox::User=$(id -un)")
  (cd "$work" && "${apt[@]}" update && "${apt[@]}" source "${@:2}") >/dev/null
}

# need_sources PACKAGE: unpacks the upstream sources of a Debian package into $TOOLS/sources/PACKAGE.
need_sources() {
  local prefix=$TOOLS/sources/$1 work
  [ ! -d "$prefix" ] && command -v apt-get >/dev/null || return 0
  say "unpacking the sources of $1 in $prefix"
  mkdir -p "$TOOLS/sources"
  work=$(mktemp -d "$prefix.XXXXXX")
  mkdir "$work/tree"
  get_sources "$work" --download-only "$1" || { rm -rf "$work"; return 1; }
  tar -xf "$work"/*.orig.tar.* -C "$work/tree" --strip-components=1 --no-same-owner
  mv "$work/tree" "$prefix"
  rm -rf "$work"
}

need_python_toolchains() {
  need_python triton "${TRITON_WHEELS[@]}"
  need_python triton-3.6 "${OLDEST_TRITON_WHEELS[@]}"
  need_python cutedsl "${CUTEDSL_WHEELS[@]}"
  need_python pallas "${PALLAS_WHEELS[@]}"
  need_python halide "${HALIDE_WHEELS[@]}"
  need_python python "${PYTHON_WHEELS[@]}"
  need_python jupyter "${JUPYTER_WHEELS[@]}"
  need_real_kernels
  need_build_hosts
  need_pypi_torch
}

# Toolchains that have caches of their own. Rust and Java are often installed in other ways.
need_other_languages() {
  need_conda go go-nocgo
  need_conda zig zig=0.15
  command -v cargo >/dev/null || need_packages cargo
  command -v javac >/dev/null || need_packages default-jdk-headless
}

need_python_headers() {
  PYTHON=${PYTHON:-python3}
  command -v "$PYTHON" >/dev/null || need_packages python3-dev
  "$PYTHON" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    { say "set PYTHON to a Python from 3.11 on"; return 1; }
  PYTHON_INCLUDE=$("$PYTHON" -c 'import sysconfig; print(sysconfig.get_path("include"))')
  [ -f "$PYTHON_INCLUDE/Python.h" ] || need_packages python3-dev
  export PYTHON PYTHON_INCLUDE
}

# Code that is compiled against a newer system's headers cannot be linked against glibc 2.28.
can_make_dist() {
  grep -qx VERSION_CODENAME=bookworm /etc/os-release && [ "$(uname -m)" = x86_64 ]
}

need_dist_tools() {
  need_build_packages "${DIST_PACKAGES[@]}"
  need_conda old-glibc "${OLD_GLIBC_PACKAGES[@]}"
  need_python dist "${DIST_WHEELS[@]}"
  PYTHON=$TOOLS/dist/bin/python need_python_headers
}

has_nvcc() {
  command -v nvcc >/dev/null || [ -x "${CUDA_HOME:-/usr/local/cuda}/bin/nvcc" ]
}

need_gpu_toolchains() {
  need_packages "${GPU_PACKAGES[@]}"
  need_offered rocm-device-libs # After Debian 12 the name has a version, and hipcc depends on it.
  need_wheels cutlass --no-deps "$CUTLASS_WHEEL"
  has_nvcc || need_wheels cuda "$CUDA_WHEELS"
}

# Tells the tests where the toolchains are. It sets the vendors' variables, because the tests clear
# kiln's own.
find_toolchains() {
  local cuda=$TOOLS/cuda/nvidia/cu13
  export KILN_TEST_TOOLS=$TOOLS
  [ -z "${KILN_CUDA_HOME:-}" ] || export CUDA_HOME=$KILN_CUDA_HOME
  [ -z "${KILN_CUDA_CUTLASS:-}" ] || export CUTLASS_PATH=$KILN_CUDA_CUTLASS
  has_nvcc || [ ! -d "$cuda" ] || export CUDA_HOME=$cuda
  [ ! -d "$TOOLS/cutlass" ] || export CUTLASS_PATH=${CUTLASS_PATH:-$TOOLS/cutlass}
  [ ! -x "$TOOLS/sycl/bin/icpx" ] || export SYCLCXX=${SYCLCXX:-$TOOLS/sycl/bin/icpx}
}

need_build_packages() {
  local premake=(premake4)
  ! command -v premake5 >/dev/null || premake=()
  need_packages "${BUILD_PACKAGES[@]}" "${premake[@]}" "$@"
}

# The cross compiler and emulator let an x86 machine run the NEON and SVE tests.
need_test_packages() {
  local cross=()
  [ "$(uname -m)" != x86_64 ] || cross=(g++-aarch64-linux-gnu qemu-user)
  need_build_packages "${TEST_PACKAGES[@]}" "${REMOTE_PACKAGES[@]}" "${cross[@]}"
  need_nginx
  need_projects
  command -v ld.gold >/dev/null || need_offered binutils-gold
  need_offered "libclang-rt-$(clang -dumpversion | cut -d. -f1)-dev" runsc
}
