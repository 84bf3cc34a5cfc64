std = "luajit"
max_line_length = 100
self = false
-- stylua wraps code, but cannot wrap the source text that tests hold in strings.
files["tests/**/*_spec.lua"] = { std = "+busted", max_line_length = 120 }
files["examples/backends/fortran.lua"] = { max_line_length = 120 }
files["premake5.lua"] = {
  read_globals = {
    "buildoptions", "configuration", "configurations", "defines", "excludes", "files", "filter",
    "includedirs", "kind", "language", "linkoptions", "links", "location", "project",
    "removefiles", "solution", "targetdir", "targetextension", "targetname", "targetprefix",
    "workspace", "_ACTION", "_PREMAKE_COMMAND",
  },
}
