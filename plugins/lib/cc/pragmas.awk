# Decides whether a precompiled header would mean what its text does. A compiler saves only some of
# the state that pragmas set, so only those that are known to leave none are allowed.
#
# It reads the header as `-E -dD` prints it, with each _Pragma turned into `kiln_pragma STRING`.
# The preprocessor acts on some pragmas and prints nothing of them, so it also reads the files
# themselves, and writes a probe: C that asks the preprocessor about the pragmas found there. It is
# then run again, with `is_probed` set, on what the preprocessor made of the probe.
#
# clang also reorders the code that a precompiled header runs at start-up, so there may be only one
# piece of that. HEADER.order gets the flags that make clang show the pieces, for the second run.
#
#   header        the name of the header's text. HEADER.gch is emptied if it must not be used.
#   messages      the file of what the compiler said of the header
#   strict        flags that make warnings errors. HEADER.flags gets them if its users need them.
#   stand_in      the name that __BASE_FILE__ has in the header, which its users need not have

BEGIN {
  END_OF_WORD = "([^A-Za-z0-9_]|$)"
  # These leave nothing, or only what is saved. A warning of theirs is in the header's log.
  HARMLESS = "^(once|(GCC|clang) system_header|GCC (warning|error)|(end)?region|mark)" END_OF_WORD
  # These belong to the statement or declaration that they stand by.
  ATTACHED = "^((no)?unroll(_and_jam)?|ivdep|GCC (unroll|ivdep|novector)|clang loop|omp (atomic" \
    "|barrier|critical|declare (simd|reduction)|flush|for|masked|master|ordered|parallel|scan" \
    "|sections?|simd|single|task(group|loop|wait|yield)?))" END_OF_WORD
  # These are printed wherever they are acted on.
  PRINTED = "^(pack|omp|message|warning|(GCC|clang) (diagnostic|visibility|target|optimize" \
    "|(push|pop)_options|attribute))" END_OF_WORD
  # The preprocessor works these macros out at each use, and prints no definition of them.
  COMPUTED = "^__(has_|is_|(COUNTER|LINE|(BASE_)?FILE(_NAME)?|INCLUDE_LEVEL|DATE|TIME(STAMP)?)__$)"
}

function refuse() {
  is_refused = 1
  exit
}

function nest(kind, step) {
  depth[kind] += step
  if (depth[kind] < 0) refuse()
}

function squeezed(text) {
  gsub(/[ \t\f\v]+/, " ", text)
  gsub(/^ | $/, "", text)
  return text
}

# The content of a string literal, in which only quotes, backslashes and octal bytes are escaped.
function unescaped(text,    plain, at, code) {
  while ((at = index(text, "\\"))) {
    plain = plain substr(text, 1, at - 1)
    code = substr(text, at + 1, 3)
    if (code ~ /^[0-7][0-7][0-7]$/) {
      code = substr(code, 1, 1) * 64 + substr(code, 2, 1) * 8 + substr(code, 3)
      plain = plain sprintf("%c", code)
      text = substr(text, at + 4)
    } else {
      plain = plain substr(code, 1, 1)
      text = substr(text, at + 2)
    }
  }
  return plain text
}

# The macro that a pragma pushes or pops, or "".
function macro_of(pragma) {
  if (!match(pragma, /^(push|pop)_macro ?\( ?"[A-Za-z0-9_]+"/)) return ""
  pragma = substr(pragma, 1, RLENGTH - 1)
  return substr(pragma, index(pragma, "\"") + 1)
}

function judge_pack(pragma) {
  gsub(/ /, "", pragma)
  if (pragma ~ /^pack\(push(,[0-9]+)?\)$/) nest("pack", 1)
  else if (pragma == "pack(pop)") nest("pack", -1)
  else if (pragma !~ /^pack\([0-9]*\)$/) refuse()
  else if (!depth["pack"]) is_packed = pragma != "pack()"
}

# Within a system header, warnings are silent anyway. So there only a silence that outlasts it counts.
function note_silence() {
  has_silenced_any = 1
  if (!is_system || !diagnostic_depth) has_silenced = 1
}

# Judges a pragma that is acted on.
function judge(pragma,    name) {
  pragma = squeezed(pragma)
  if (pragma ~ HARMLESS || pragma ~ ATTACHED) return
  if (pragma ~ /^pack ?\(/) judge_pack(pragma)
  else if (pragma ~ /^GCC visibility push/) nest("visibility", 1)
  else if (pragma == "GCC visibility pop") nest("visibility", -1)
  else if (pragma == "GCC push_options") nest("options", 1)
  else if (pragma == "GCC pop_options") nest("options", -1)
  # Not `optimize`: g++ would save the macros that it sets, such as __FAST_MATH__, despite the pop.
  else if (pragma ~ /^GCC target[ ("]/ && depth["options"]) return
  else if (pragma ~ /^clang attribute push/) nest("attribute", 1)
  else if (pragma == "clang attribute pop") nest("attribute", -1)
  else if (pragma ~ /^omp (begin declare variant|(begin )?declare target$)/) nest("omp", 1)
  else if (pragma ~ /^omp end declare (variant|target)$/) nest("omp", -1)
  else if (pragma ~ /^(GCC|clang) diagnostic push$/) diagnostic_depth++
  else if (pragma ~ /^(GCC|clang) diagnostic pop$/) diagnostic_depth -= diagnostic_depth > 0
  else if (pragma ~ /^(GCC|clang) diagnostic ignored /) note_silence()
  else if ((name = macro_of(pragma)) != "") pushed[name] = unapplied[name] = 1
  else refuse()
}

# The string may be on a later line than `kiln_pragma`.
function judge_operators(text,    at, literal) {
  while (awaits_string || (at = index(text, "kiln_pragma"))) {
    if (!awaits_string) text = substr(text, at + length("kiln_pragma"))
    awaits_string = text !~ /[^ \t]/
    if (awaits_string) return
    if (!match(text, /^[ \t]*"([^"\\]|\\.)*"/)) refuse()
    literal = substr(text, 1, RLENGTH - 1)
    text = substr(text, RLENGTH + 1)
    judge(unescaped(substr(literal, index(literal, "\"") + 1)))
  }
}

# Notes a pragma that is written in a file, whether or not it is acted on.
function note(pragma,    name) {
  gsub(/\/\*([^*]|\*+[^*\/])*\*+\//, " ", pragma)
  sub(/(\r|\/\/).*/, "", pragma)
  pragma = squeezed(pragma)
  if (pragma ~ HARMLESS || pragma ~ ATTACHED || pragma ~ PRINTED) return
  if ((name = macro_of(pragma)) != "") pushed[name] = 1
  else if (index(pragma, "/*")) refuse()
  else unknown[pragma] = 1
}

# Whatever could be a directive counts, even within a comment.
function scan(path,    status, line, more) {
  while ((status = (getline line < path)) > 0) {
    while (line ~ /(\\|\?\?\/)[ \t\r]*$/ && (getline more < path) > 0) {
      sub(/(\\|\?\?\/)[ \t\r]*$/, "", line)
      line = line more
    }
    while (index(line, "pragma") && match(line, /(#|%:|\?\?=|\*\/)[ \t\f\v]*pragma/)) {
      line = substr(line, RSTART + RLENGTH)
      note(line)
    }
  }
  close(path)
  if (status < 0) refuse()
}

# Each part of the probe prints one pragma if all is well: an unknown one if the preprocessor hands
# it on, and a macro's if nothing is left to pop.
function write_probe(    name, pragma, count, parts, line) {
  for (name in pushed) {
    parts = parts "#undef " name "\n#define " name " 7301\n#pragma pop_macro(\"" name "\")\n"
    parts = parts "#if " name " == 7301\n#pragma kiln_balanced\n#endif\n"
    count++
  }
  while (count && (getline line < header) > 0) print line
  for (pragma in unknown) {
    parts = parts "#pragma " pragma "\n"
    count++
  }
  printf "#pragma kiln_expects %d\n%s", count, parts
}

# gcc forgets which warnings were silenced, and clang what there is to pop. So a user of the header
# is made to fail if that shows. Where the header itself gives warnings, as PyTorch's do, nearly
# every user would fail, and all for a log that is not clean anyway.
function flags_for_users(    line) {
  if ("__clang__" in defined) return diagnostic_depth ? "-Werror=unknown-pragmas" : ""
  if ((getline line < messages) > 0) return ""
  return has_silenced || has_silenced_any && diagnostic_depth ? strict : ""
}

function flags_for_order() {
  if (!("__clang__" in defined)) return "-E /dev/null"
  return "-include " header " -S -emit-llvm -fno-lto -Xclang -disable-llvm-passes /dev/null"
}

function conclude(    name, path) {
  for (name in depth) if (depth[name]) refuse()
  if (is_packed || awaits_string) refuse()
  # What was read here is as if no _Pragma had popped a macro.
  for (name in unapplied) if (name in defined) refuse()
  # clang does not save that a computed macro has been undefined.
  for (name in removed) if (name ~ COMPUTED && !(name in defined)) refuse()
  # gcc does not save that a macro of its own, or of the command line, has been undefined.
  if (!("__clang__" in defined)) for (name in predefined) if (name in removed) refuse()
  for (path in files) scan(path)
  write_probe()
}

is_probed {
  if (/^define .*@__cxx_global_var_init/) initialisers++
  if ($1 == "@llvm.global_ctors" && $5 != "[1") is_reordered = 1
  if ($2 == "kiln_expects") missing = $3 + 1
  if ($1 == "#pragma" && missing != "") missing--
  next
}

/^# [0-9]+ "/ { is_system = /" ([12] )?3( 4)?$/ }
/^# [0-9]+ "[^<].*" 1( 3)?( 4)?$/ {
  sub(/^[^"]*"/, "")
  sub(/"[^"]*$/, "")
  files[unescaped($0)] = 1
  next
}
$0 == "# 1 \"" header "\"" { for (name in defined) if (!(name in removed)) predefined[name] = 1 }
/^# [0-9]+ "/ { next }
/^#undef / {
  removed[$2] = 1
  next
}
/^#define / {
  sub(/\(.*/, "", $2)
  defined[$2] = 1
  delete removed[$2]
  next
}
sub(/^[ \t]*#[ \t]*pragma/, "") {
  judge($0)
  next
}
/^[ \t]*#/ || stand_in != "" && index($0, "\"" stand_in "\"") { refuse() }
{ judge_operators($0) }

END {
  if (!is_probed) print flags_for_users() > (header ".flags")
  if (!is_probed) print flags_for_order() > (header ".order")
  if (!is_probed && !is_refused) conclude()
  if (initialisers > 1) is_reordered = 1
  if (is_probed && (missing == "" || missing > 0 || is_reordered)) printf "" > (header ".gch")
}
