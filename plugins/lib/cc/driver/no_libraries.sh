# Empties kiln-link-alone, unless the libraries that it leaves out would leave no trace in a kernel
# that uses none of them. A library of no code is linked with them and without them to find out.
#
# Usage: sh no_libraries.sh OUTPUT
# shellcheck shell=sh
output=$1

# Runs the command in a file, less the object.
link_nothing() {
  grep -v -x -F kiln-object.o "$1" | xargs -d '\n' env
}

are_alike() {
  link_nothing kiln-link && mv "$output" kiln-expected &&
    link_nothing kiln-link-alone && cmp "$output" kiln-expected
}

[ -s kiln-link-alone ] || exit 0
are_alike >/dev/null 2>&1 || : >kiln-link-alone
