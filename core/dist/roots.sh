# Makes minimal Debian systems under $TOOLS/roots, and runs commands in them. A developer's machine
# has much that a user's lacks, so only such a root shows what kiln really needs. ./dev sources this
# file, after packages.sh.
# shellcheck shell=bash

ROOTS=$TOOLS/roots
# The number of the root's unprivileged user, whose name is "user" and whose home is /home/user.
ROOT_USER_ID=1000
# These files and variables say how this machine reaches the network, and a root gets them too.
NETWORK_FILES=(/etc/resolv.conf /etc/hosts /etc/pip.conf /usr/local/share/ca-certificates)
NETWORK_VARIABLES=({http,https,no}_proxy {HTTP,HTTPS,NO}_PROXY PIP_INDEX_URL)

# need_root NAME SUITE [PACKAGE...]: makes $ROOTS/NAME from a suite such as bookworm, with Debian's
# required packages, apt, and the packages that are named. What commands change in a root stays.
need_root() {
  local root=$ROOTS/$1 suite=$2 wanted=${*:2} options=() mirror setting
  [ "$(cat "$root/wanted" 2>/dev/null)" != "$wanted" ] || return 0
  need_packages mmdebstrap debian-archive-keyring
  say "making a minimal Debian $suite in $root"
  [ $# = 2 ] || options+=("--include=${*:3}")
  while read -r setting; do
    options+=("--aptopt=$setting")
  done < <(apt-config dump Acquire | grep -E '^Acquire::(https?::|Check-)')
  # If this machine is not Debian, it lists no mirror, and mmdebstrap uses its default.
  # shellcheck disable=SC2016  # This is apt's own variable.
  mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | sed -n '\,/debian/$,p')
  mkdir -p "$ROOTS"
  as_root rm -rf --one-file-system "$root"
  as_root unshare --mount mmdebstrap --quiet --mode=root --variant=minbase \
    --dpkgopt=force-unsafe-io "${options[@]}" "$suite" "$root" ${mirror:+"${mirror%%$'\n'*}"}
  tar -ch --ignore-failed-read "${NETWORK_FILES[@]}" 2>/dev/null | as_root tar -x -C "$root"
  # shellcheck disable=SC2016  # The root's shell expands these.
  in_root "$1" sh -ec '
    printf "#!/bin/sh\nexit 101\n" >/usr/sbin/policy-rc.d  # No package may start a server.
    chmod +x /usr/sbin/policy-rc.d
    [ ! -x /usr/sbin/update-ca-certificates ] || update-ca-certificates >/dev/null
    useradd --create-home --uid "$1" user
    echo "$2" >/wanted' sh "$ROOT_USER_ID" "$wanted"
}

# in_root NAME [--user] [--offline] [--bind OUTSIDE INSIDE]... COMMAND...: runs a command in a root,
# with a clean environment, in the home folder of root or of the unprivileged user. The command has
# mounts and processes of its own, and all of them end with it. Unless it is offline, it shares this
# machine's network.
in_root() {
  local root=$ROOTS/$1 home=/root become=() binds=() network=() namespaces=(--mount --pid) name
  shift
  while [[ $1 = --* ]]; do
    case $1 in
    --user)
      home=/home/user
      become=(setpriv --reuid user --regid user --init-groups)
      shift
      ;;
    --offline)
      namespaces+=(--net)
      shift
      ;;
    --bind)
      binds+=("$2" "$3")
      shift 3
      ;;
    *) say "in_root has no option $1" && return 2 ;;
    esac
  done
  for name in "${NETWORK_VARIABLES[@]}"; do
    [ -z "${!name:-}" ] || network+=("$name=${!name}")
  done
  as_root unshare "${namespaces[@]}" --fork --kill-child \
    bash -ec "$(declare -f enter_root); enter_root \"\$@\"" bash "$root" "${binds[@]}" -- \
    env -i -C "$home" "HOME=$home" LANG=C.UTF-8 "TERM=${TERM:-dumb}" "${network[@]}" \
    PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "${become[@]}" "$@"
}

# enter_root ROOT [OUTSIDE INSIDE]... -- COMMAND...: this is the first process of the new namespaces.
# It uses pivot_root, because the kernel refuses user namespaces to a process under chroot.
enter_root() {
  local root=$1
  shift
  mount --bind "$root" "$root"
  mount -t proc proc "$root/proc"
  mount --rbind /dev "$root/dev"
  mount --rbind /sys "$root/sys"
  while [ "$1" != -- ]; do
    mount --rbind -o X-mount.mkdir "$1" "$root$2"
    shift 2
  done
  cd "$root" || return
  pivot_root . .
  PATH=/usr/bin:/bin
  umount --lazy .
  cd /
  # The shell stays, as the first process has to collect the orphans.
  exec bash -c '"$@"; exit' bash "${@:2}"
}
