-- A backend for a toolchain that lives in HOME. Cargo builds a kernel's dependencies once, in a
-- folder that kiln keeps. It works offline, so fetch any crates first with `cargo fetch`.
local kiln = require "kiln"

local HOME = os.getenv "HOME" or ""
local CARGO_HOME = os.getenv "CARGO_HOME" or HOME .. "/.cargo"
local RUSTUP_HOME = os.getenv "RUSTUP_HOME" or HOME .. "/.rustup"
local MANIFEST = [[
package = { name = "kernel", version = "0.0.0", edition = "2021" }
lib = { path = "kernel.rs", crate-type = ["cdylib"] }
[workspace]
[dependencies]
]]

return {
  name = "rust",
  options = {
    source = { type = "text", required = true },
    dependencies = { type = "text", default = "", doc = "lines for Cargo.toml" },
    functions = { type = "functions", default = {} },
  },
  env = { "RUSTFLAGS", "RUSTUP_TOOLCHAIN" },
  plan = function(request)
    return {
      files = { ["kernel.rs"] = request.source, ["Cargo.toml"] = MANIFEST .. request.dependencies },
      steps = { { "cargo", "build", "--release", "--offline", "--quiet", "--target-dir=target" } },
      outputs = { "target/release/libkernel.so" },
      env = { CARGO_HOME = CARGO_HOME, RUSTUP_HOME = RUSTUP_HOME },
      caches = { cargo = { link = "target" } },
      noise = { CARGO_HOME .. "/.global-cache*", CARGO_HOME .. "/.package-cache*" },
    }
  end,
  load = function(artifact, request)
    return kiln.library(artifact:path(), request.functions)
  end,
}
