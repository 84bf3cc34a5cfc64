# Writes the files of a group's translation unit, from the members' texts that members.lua makes.
#
#   text      = { section }
#   section   = "kiln-section" KIND NAME [ ARGUMENT ] newline { line }
#
#   prefix    the source up to its last leading #include. ARGUMENT is its digest, for kiln-layouts.
#   flags     more flags for the compiler
#   rest      the same, less the includes that a precompiled header has
#   poison    directives for kiln-poison.h
#   traps     declarations for kiln-traps.h
#   code      the member's code, for the file that ARGUMENT names
#   body      what brings that code into `main`
#   probes    code that is compiled after every member's in C, and before the traps in C++
#
# The file `main` begins with the first member's section of the kind `start`, "prefix" or "rest".

BEGIN { print "#pragma GCC system_header" > "kiln-traps.h" }

function end_section() {
  if (is_own_file) close(file)
  is_own_file = 0
  file = ""
}

function begin_member(name, layout) {
  print name, layout > "kiln-layouts"
  print "-ffile-prefix-map=" name "-=" > "kiln-flags"
}

function begin_body() {
  file = main
  if (bodies++) return
  print "#ifndef KILN_HEADERS_ONLY\n#include \"kiln-support.h\"" > main
  print "#ifdef __cplusplus\n#include \"kiln-probes.h\"\n#include \"kiln-traps.h\"\n#endif" > main
}

function begin_own_file(path) {
  file = path
  is_own_file = 1
}

$1 == "kiln-section" {
  end_section()
  if ($2 == "prefix") begin_member($3, $4)
  if ($2 == start && !members++) file = main
  if ($2 == "flags") file = "kiln-flags"
  if ($2 == "poison") file = "kiln-poison.h"
  if ($2 == "traps") file = "kiln-traps.h"
  if ($2 == "code") begin_own_file($4)
  if ($2 == "body") begin_body()
  if ($2 == "probes") {
    begin_own_file($3 ".h")
    print "#include \"" file "\"" > "kiln-probes.h"
  }
  next
}

file != "" { print > file }

END { print "#ifndef __cplusplus\n#include \"kiln-probes.h\"\n#endif\n#endif" > main }
