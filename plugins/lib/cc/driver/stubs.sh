# Makes a stub in the folder kiln-stubs for each library that LIBRARY needs, and adds the stubs to
# the command in kiln-link-alone. That file is emptied if a stub cannot be made.
#
# A stub has the name of its library, but only those of its symbols that LIBRARY uses. The linker
# reads it many times sooner than it reads the C++ library, and writes the same references.
#
# Usage: sh stubs.sh LIBRARY
# shellcheck shell=sh

make_stubs() {
  read -r linker <kiln-link-alone || return
  readelf -dVW --dyn-syms "$1" >kiln-needs || return
  names=$(awk -f kiln-stubs.awk kiln-needs) || return
  [ -n "$names" ] || return 0
  as kiln-stubs.s -o kiln-stubs.o || return
  echo --no-as-needed >>kiln-link-alone
  for name in $names; do
    "$linker" -shared -soname "$name" --version-script "$name.map" kiln-stubs.o \
      -o "kiln-stubs/$name" || return
    echo "kiln-stubs/$name" >>kiln-link-alone
  done
}

mkdir kiln-stubs
make_stubs "$1" 2>/dev/null || : >kiln-link-alone
