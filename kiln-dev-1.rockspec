rockspec_format = "3.0"
package = "kiln"
version = "dev-1"
source = { url = "." } -- For `luarocks make` in a checkout.
description = {
  summary = "Compiles kernels in parallel, caches and loads them. Needs LuaJIT.",
  license = "MIT",
}
supported_platforms = { "linux" }
dependencies = { "lua == 5.1", "argparse >= 0.7", "dkjson" }
build = {
  type = "command",
  install_command = 'core/dist/install-rock "$(PREFIX)" "$(LUADIR)" "$(BINDIR)"',
  copy_directories = { "docs" },
}
