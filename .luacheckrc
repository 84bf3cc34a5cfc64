std = "luajit"
max_line_length = 100
self = false
files["tests/**/*_spec.lua"] = { std = "+busted" }
files["premake5.lua"] = {
  read_globals = {
    "buildoptions", "configuration", "configurations", "defines", "excludes", "files", "filter",
    "includedirs", "kind", "language", "linkoptions", "links", "location", "project",
    "removefiles", "solution", "targetdir", "targetname", "workspace",
  },
}
