# Reads what `gcc -###` or `clang -###` printed, and writes each command to a file, with one word on
# each line. It fails on anything that it does not know. commands.sh runs it, and for gcc sets
# LINKER to the program that collect2 would run. If LINKS_ONLY is set, only the links will be used.

function refuse() {
  is_refused = 1
  exit 1
}

# Splits a line into words[command, 1...]. A word in quotes has \ before each ", \ and $.
function read_command(command, line,    word, plain, at) {
  while (line != "") {
    if (!match(line, /^ ("([^"\\]|\\.)*"|[^ "\\|]+)/)) refuse()
    word = substr(line, 2, RLENGTH - 1)
    line = substr(line, RLENGTH + 1)
    if (word ~ /^"/) word = substr(word, 2, length(word) - 2)
    plain = ""
    while ((at = index(word, "\\")) > 0) {
      plain = plain substr(word, 1, at - 1) substr(word, at + 1, 1)
      word = substr(word, at + 2)
    }
    words[command, ++sizes[command]] = plain word
  }
}

# Gives the temporary file that a command writes a name of its own, in every command.
function rename_output(command, name,    i) {
  for (i = sizes[command] - 1; i > 1; i--) {
    if (words[command, i] == "-o") {
      renamed[words[command, i + 1]] = name
      return
    }
  }
  refuse()
}

function has_word(command, word,    i) {
  for (i = 2; i <= sizes[command]; i++) if (words[command, i] == word) return 1
  return 0
}

# Writes a command to a file, less the words that match `omitted`.
function write_command(command, file, omitted,    i, word) {
  for (i = 1; i <= sizes[command]; i++) {
    word = words[command, i]
    if (word in renamed) word = renamed[word]
    # The linker's plugin serves only link-time optimisation, and needs the driver's variables.
    if (command == count && word == "-plugin") {
      i++
    } else if (word !~ /^-plugin-opt=/ && (omitted == "" || word !~ omitted)) {
      if (word ~ /^-flto/ || index(word, ENVIRON["TMPDIR"])) refuse()
      if (word ~ /^-f(openmp|openacc)$/ && ENVIRON["LINKS_ONLY"] == "") refuse()
      print word > file
    }
  }
}

/^ \(in-process\)$/ { next }
/^ / { read_command(++count, $0); next }
/^[A-Z_]+=|^(Using built-in specs|Reading specs from|Configured with:|Supported LTO) ?/ { next }
/^(Target|Thread model|InstalledDir|Configuration file): |^([A-Za-z]+ )*(gcc|clang) version / { next }
# Any other line may be a warning, which belongs in the log of each build.
{ refuse() }

END {
  if (is_refused || count < 2 || count > 3) exit 1
  if (ENVIRON["LINKER"] != "") {
    if (words[count, 1] !~ /\/collect2$/) refuse()
    words[count, 1] = ENVIRON["LINKER"]
  }
  rename_output(count - 1, "kiln-object.o")
  if (count == 3) rename_output(1, "kiln-object.s")

  # A gcc that has been moved also tells the compiler proper where it is through a variable.
  if (!has_word(1, "-iprefix")) write_command(1, "kiln-compile")
  if (count == 3) write_command(2, "kiln-assemble")
  else print "true" > "kiln-assemble"

  # A warning names the object, so the driver is left to give it.
  words[count, ++sizes[count]] = "--fatal-warnings"
  write_command(count, "kiln-link")
  write_command(count, "kiln-link-alone", "^-l")
  print "-z\ndefs" > "kiln-link-alone"
}
