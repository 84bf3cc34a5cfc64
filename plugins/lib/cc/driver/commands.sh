# Asks a compiler's driver which commands it would run, and writes them to the files that init.lua
# names. A file is left empty unless its command is sure to do what the driver would.
#
# Usage: sh commands.sh SOURCE COMPILER ARGUMENT...
# shellcheck shell=sh
source=$1
shift

# Empties the commands' files.
clear_commands() {
  for file in kiln-compile kiln-assemble kiln-link kiln-link-alone; do : >$file; done
}

give_up() {
  clear_commands
  exit 0
}

clear_commands
command -v readelf >/dev/null || give_up

# A script or a launcher may set variables that -### does not show, so only a real driver will do.
driver=$(command -v "$1") || give_up
[ "$(head -c 4 "$driver")" = "$(printf '\177ELF')" ] || give_up

# clang would name the scratch folder in its commands.
PWD=/proc/self/cwd "$@" -### >kiln-listing 2>&1 || give_up

# gcc's driver has this message in it, and a program that only starts that driver does not.
if ! grep -q -F 'Using built-in specs' "$driver"; then
  awk -f kiln-commands.awk kiln-listing || give_up
  # clang is its own compiler proper.
  read -r compiler <kiln-compile || give_up
  # shellcheck disable=SC3013 # dash, bash and BusyBox all have -ef.
  [ "$compiler" -ef "$driver" ] || give_up
  exit 0
fi

# gcc links through collect2, which says what linker it finds only when it is run.
for word; do
  shift
  [ "$word" = "$source" ] || set -- "$@" "$word"
done
"$@" -Wl,--version >/dev/null 2>kiln-collected || give_up
LINKER=$(sed -n '/^collect2 version /{n;s/ -.*//p;}' kiln-collected)
[ -x "$LINKER" ] || give_up
LINKER=$LINKER awk -f kiln-commands.awk kiln-listing || give_up
