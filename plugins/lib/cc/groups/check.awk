# Judges the compiling of a group, whose result is the file `object`. It prints the name of each
# member that must be built alone, and fails if the fault is not one member's. Otherwise it prints
# the headers' warnings, with which every member's log begins. With `has_pure_statics`, the
# members have promised that running each other's initialisers of templates' statics is harmless.

BEGIN {
  NAME_LENGTH = 21
  # A string that is built from a member's name may be stored in pieces, so less than all is sought.
  PART_LENGTH = 13
  # The linker keeps any other section whole, or runs its code.
  SECTIONS = "^\\.((rela?|text|l?data|l?rodata|l?bss|tdata|tbss|gcc_except_table|note)(\\.|$)" \
    "|debug_|(eh_frame|comment|group|symtab|symtab_shndx|strtab|shstrtab|llvm_addrsig" \
    "|linker-options|init_array)$)"

  read_members()
  check_headers()
  warnings = text_of("kiln-headers.log")
  messages = text_of("kiln-group.log")
  if (text_of("kiln-status") + 0 != 0 || messages != warnings) fail(messages)
  # A warning gives the line of the #include, which is the first member's.
  for (name in layouts) if (warnings != "" && layouts[name] != first_layout) blame(name)
  check_object()
  check_strings()
  printf "%s", warnings
}

function fail(reason) {
  print reason
  exit 1
}

function blame(name) {
  if (!blamed[name]++) print name " cannot be in a group"
}

function text_of(path,    line, text) {
  while ((getline line < path) > 0) text = text line "\n"
  return text ""
}

function read_members() {
  while ((getline < "kiln-layouts") > 0) {
    layouts[$1] = $2 ""
    owners[substr($1, 1, PART_LENGTH)] = $1
    if (first_layout == "") first_layout = $2 ""
  }
}

# A header that a member includes after its code must add nothing to those before.
function check_headers(    line, has_ended) {
  while ((getline line < "kiln-headers.i") > 0) {
    if (has_ended && line ~ /[^ \t]/) fail("a late #include is not a repeat")
    if (line == "kiln_end_of_headers") has_ended = 1
  }
}

# The first member whose name is in a text, or "".
function owner_of(text,    at, part) {
  while ((at = index(text, "kiln_"))) {
    part = substr(text, at, PART_LENGTH)
    if (part in owners) return owners[part]
    text = substr(text, at + 1)
  }
  return ""
}

# The name that a member's symbol has in its library, or "" if it keeps its own.
function plain_name(symbol, owner,    rest, size) {
  if (index(symbol, owner "_") == 1) return substr(symbol, NAME_LENGTH + 2)
  if (index(symbol, "_ZN" NAME_LENGTH owner) != 1) return ""
  rest = substr(symbol, length("_ZN" NAME_LENGTH) + NAME_LENGTH + 1)
  if (!match(rest, /^[0-9]+/)) return ""
  size = substr(rest, 1, RLENGTH) + 0
  return substr(rest, RLENGTH + size + 1) == "E" ? substr(rest, RLENGTH + 1, size) : ""
}

function check_symbol(symbol, type, binding, section,    owner, plain, is_own) {
  owner = owner_of(symbol)
  if (binding != "LOCAL") is_global[symbol] = 1
  # Such a variable guards an initialiser that every member's library would run.
  if (symbol ~ /^_ZGV[^Z]/ && owner == "" && !has_pure_statics)
    fail("a template has a static to initialise")
  if (owner == "") {
    if (binding == "GLOBAL" && section != "UND" && symbol !~ /^\./) fail(symbol " has no owner")
    return
  }
  plain = plain_name(symbol, owner)
  if (binding != "LOCAL" && plain != "") exported[owner, plain] = 1
  if (section == "UND" || binding == "GLOBAL" && plain == "" || symbol ~ /^_ZGV[^Z]/) blame(owner)
  # So may a static that a header's template has for one of the member's types.
  is_own = symbol !~ /^_Z/ || symbol ~ ("^_Z(GV)?Z*N[KL]?" NAME_LENGTH owner)
  if ((type == "OBJECT" || type == "TLS") && !is_own) blame(owner)
}

function check_object(    command, key, parts) {
  command = "readelf -SsW " object
  while ((command | getline) > 0) {
    if (sub(/^ *\[ *[1-9][0-9]*\] /, "")) {
      if ($1 !~ SECTIONS) fail("the section " $1 " cannot be divided")
    } else if ($1 ~ /^[0-9]+:$/ && NF >= 8 && $4 != "SECTION" && $4 != "FILE") {
      check_symbol($NF, $4, $5, $(NF - 1))
    }
  }
  if (close(command) != 0) fail("readelf failed")
  # Alone, a member's function would also take the calls that the headers make to that name.
  for (key in exported) {
    split(key, parts, SUBSEP)
    if (parts[2] in is_global) blame(parts[1])
  }
}

# A member's name is in its data if a macro has made a string of one of its names or types.
function check_strings(    command, line, owner) {
  command = "strings -d -n " PART_LENGTH " " object
  while ((command | getline line) > 0) if ((owner = owner_of(line)) != "") blame(owner)
  if (close(command) != 0) fail("strings failed")
}
