# Reads what `readelf -dVW --dyn-syms` says of a library, and prints the name of each library that
# it needs. kiln-stubs.s gets a definition of every symbol that it takes from those. NAME.map gets
# the version script that exports one library's share of the symbols, and hides the rest.
#
# A symbol with no version does not say where it comes from, so no stub has it. The loader will
# seek it in every library, and kiln-link-alone is extended so that the linker leaves it undefined.

function refuse() {
  is_refused = 1
  exit 1
}

$2 == "(NEEDED)" {
  if ($NF !~ /^\[[A-Za-z][-+._A-Za-z0-9]*\]$/) refuse()
  needed[++count] = substr($NF, 2, length($NF) - 2)
}

# A row is "NUMBER: VALUE SIZE TYPE BINDING VISIBILITY UND SYMBOL@VERSION (INDEX)".
$1 ~ /^[0-9]+:$/ && / UND .*@/ {
  if (NF != 9 || $4 !~ /^(FUNC|OBJECT|TLS|NOTYPE)$/) refuse()
  symbol = substr($8, 1, index($8, "@") - 1)
  symbols_at[$9] = symbols_at[$9] symbol "; "
  print ($4 == "TLS" ? ".section .tbss" : ".bss") > "kiln-stubs.s"
  printf ".globl %s\n.type %s, STT_%s\n%s: .zero 1\n", symbol, symbol, $4, symbol > "kiln-stubs.s"
}

$1 ~ /^[0-9]+:$/ && NF == 8 && $5 == "GLOBAL" && $7 == "UND" && $8 !~ /@/ {
  print "--ignore-unresolved-symbol=" $8 >> "kiln-link-alone"
}

$4 == "File:" { library = $5 }

# A row is "OFFSET: Name: VERSION Flags: FLAGS Version: INDEX". One version hides the other symbols.
$2 == "Name:" && $4 == "Flags:" {
  symbols = symbols_at["(" $NF ")"]
  if (symbols == "") refuse()
  hidden = library in scripts ? "" : "local: *; "
  scripts[library] = scripts[library] $3 " { global: " symbols hidden "};\n"
}

END {
  if (is_refused) exit 1
  print ".section .note.GNU-stack, \"\"" > "kiln-stubs.s"
  for (i = 1; i <= count; i++) {
    name = needed[i]
    print (name in scripts ? scripts[name] : "{ local: *; };") > (name ".map")
    print name
  }
}
