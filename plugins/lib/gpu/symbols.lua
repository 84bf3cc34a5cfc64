-- Takes a kernel from its name in a request's `functions` to its symbol in the binary.
--
--   name = a C++ name, with any template arguments, ["(" the parameters of an overload ")"]
--        | a mangled symbol
--
-- A name becomes an expression for the kernel's address. Compiling that instantiates the kernel,
-- and each compiler has its own way to say which symbol the expression refers to:
--
-- * NVRTC has an interface for it. The worker writes the answers to the output `names`.
-- * nvcc's front end translates device code to C, in which functions go by their symbols. A step
--   copies them from that file to `names`. The expressions are in dead code, because ptxas gives
--   more registers to a kernel whose address is really taken.
-- * clang, in hipcc and hipRTC, prints an operand of inline assembly as its symbol. The assembler
--   puts that text in a section of the code object.
--
-- Line i of `names` begins with the symbol of the i-th name, in sorted order.
local kiln = require "kiln"
local nvcc_flags = require "kiln.plugins.lib.flags.nvcc"

local M = {}

local KEPT = "kiln-kept" -- the folder of nvcc's intermediate files, unless the flags ask for them
local TRANSLATE = "--gen_c_file_name,@.c,--stub_file_name,@.stub.c,--gen_device_file_name,@.gpu"

-- The function is weak, so that several results can be linked together.
local FOR_NVCC = [[
__attribute__((weak)) __device__ void kiln_symbols_(void **kiln_symbol_) {
if (0) {
%s}
}
]]
local ASSIGNMENT = "kiln_symbol_[@] = (void *)$address;\n"
-- clang chooses among overloaded kernels only outside a device function.
local FOR_CLANG = [[
constexpr auto kiln_address_@_ = $address;
static __attribute__((used)) __device__ void kiln_query_@_() {
  asm(".pushsection .kiln_symbols\n.asciz \"kiln_symbol_@_ %c0\"\n.popsection"
      : : "i"(kiln_address_@_));
}
]]

-- This awk program reads lines such as "(kiln_symbol_[1]) = ((void *)(_Z1kPf));". Its input has a
-- file for each architecture.
local READ_SYMBOLS = [[
/^\(kiln_symbol_\[/ {
  n = split($0, words, /[^A-Za-z0-9_$]+/)
  i = words[3]
  if (i in symbols && symbols[i] != words[n - 1]) problem = "is not the same for each arch"
  symbols[i] = words[n - 1]
}
END {
  for (i = 1; i <= count; i++) if (i in symbols) print symbols[i]; else problem = "is not given"
  if (problem) { print "the symbol of a kernel in `functions` " problem > "/dev/stderr"; exit 1 }
}]]

local demangled = {} ---@type table<string, string> by symbol

--- Gives the name and parameters that a mangled symbol stands for, as C++ can spell them.
---@param symbol string
---@return string
local function demangle(symbol)
  if demangled[symbol] then return demangled[symbol] end
  if not kiln.which "c++filt" then
    kiln.fail("toolchain", "naming a kernel by its symbol needs c++filt: install binutils")
  end
  local filter = { "c++filt", "--no-recurse-limit", symbol }
  local artifact = kiln.build("command", {
    steps = { { filter, "--no-params", stdout = "name" }, { filter, stdout = "whole" } },
    outputs = { "name", "whole" },
  })
  -- The whole has a template's result too, before the name.
  local name = artifact:read("name"):match "[^\n]*"
  local text = name .. (artifact:read("whole"):match "(%b())\n$" or "")
  text = text:gsub("%(anonymous namespace%)::", ""):gsub("%[abi:[%w_]*%]", "")
  -- A function that is a template's argument is printed as "&(f(int))".
  text = text:gsub("&%(([%w_:]+)%b()%)", "&%1")
  demangled[symbol] = text:gsub("%f[%w_]restrict%f[^%w_]", "__restrict__")
  return demangled[symbol]
end

--- Gives the mangled symbol in a name, if it is one. In linked code, the symbol of a kernel that is
--- local to a file gets a suffix that begins with a dot from clang, or a prefix from nvcc. The
--- prefix may hold another function's symbol, so only the length that it states tells its end.
---@param name string
---@return string?
local function symbol_in(name)
  local length, rest = name:match "^__nv_static_(%d+)_(.*)$"
  if length then name = rest:sub(tonumber(length) + #"_" + 1) end
  return name:match "^(_Z[%w_$]+)[%w_.]*$"
end

--- Writes a C++ expression for a kernel's address.
---@param name string
---@return string
function M.address(name)
  local symbol = symbol_in(name)
  if symbol then name = demangle(symbol) end
  name = name:gsub("[\r\n]", " ") -- NVRTC puts the expression in a #pragma.
  local overloaded, parameters = name:match "^(.-)(%b())%s*$"
  if not overloaded then return "&" .. name end
  return ("static_cast<void (*)%s>(&%s)"):format(parameters, overloaded)
end

--- Repeats some text for each kernel, with its position in place of "@".
---@param template string
---@param kernels kiln.GpuKernel[]
---@return string
local function for_each(template, kernels)
  local lines = {}
  for i, kernel in ipairs(kernels) do
    lines[i] = kiln.util.codegen.fill((template:gsub("@", i)), { address = kernel.address })
  end
  return table.concat(lines)
end

--- Writes the text that ends a HIP source, and has the compiler record the kernels' symbols.
---@param kernels kiln.GpuKernel[]
---@return string
function M.clang_query(kernels)
  return for_each(FOR_CLANG, kernels)
end

--- What a plan that runs nvcc needs, to learn its kernels' symbols. It is empty for no kernels.
---@class kiln.NvccQuery
---@field text string to end the source with
---@field flags? table for the command that compiles the source
---@field before? kiln.Step
---@field after? kiln.Step writes `output`
---@field output? string

--- The folder that such a plan may write for its own use.
M.NVCC_FOLDER = KEPT

--- Gives the flags that leave the front end's translation in a folder.
---@param unit kiln.GpuUnit
---@param output string
---@return table flags
---@return string? folder if it is not KEPT
local function keeping_flags(unit, output)
  if output == "ptx" or output == "ltoir" then -- For these, nvcc does not ask for the translation.
    return { "-Xcicc", (TRANSLATE:gsub("@", KEPT .. "/kernel")) }
  end
  local own = nvcc_flags.kept_folder(nvcc_flags.parse(unit.flags.list))
  return { "--keep", not own and { "--keep-dir", KEPT } }, own
end

---@param unit kiln.GpuUnit
---@param output string
---@return kiln.NvccQuery
function M.nvcc_query(unit, output)
  local kernels = unit.kernels
  if not kernels[1] then return { text = "" } end
  local flags, own = keeping_flags(unit, output)
  -- The caller's folder may also hold the files of other sources, and of earlier builds.
  local stem = unit.source:gsub("%.cu$", ""):gsub("[][*?\\]", "\\%0")
  local files = own
    and { own .. "/", "-maxdepth", "1", "-newer", unit.source, "-name", stem .. ".*" }
  local read = { "awk", "-v", "count=" .. #kernels, READ_SYMBOLS, "{}", "+" }
  return {
    text = FOR_NVCC:format(for_each(ASSIGNMENT, kernels)),
    flags = flags,
    before = not own and { "mkdir", "-p", KEPT } or nil,
    after = { "find", files or KEPT, "-name", "*.gpu", "-exec", read, stdout = "names" },
    output = "names",
  }
end

--- Gives a kernel's symbol in a bundle that kiln's first release recorded with nvcc or hipcc. That
--- stored no symbols, but took only a plain name of no template or overload, whose symbol begins in
--- a known way.
---@param name string
---@param text string the artifact's log and binary
---@return string
local function unrecorded_symbol(name, text)
  local path = name:gsub("^::", "")
  local mangled = path:gsub("([^:]+):*", function(part)
    return #part .. part:gsub("%p", "%%%0")
  end)
  local pattern = path:find "::" and "_ZN" .. mangled .. "E" or "_ZL?" .. mangled
  return text:match(pattern .. "[%w_]*") or path:match "[^:]*$"
end

--- Gives the symbol of each kernel, by its name.
---@param artifact kiln.Artifact
---@param names string[] those in the request's `functions`, sorted
---@param binary string the artifact's first output
---@return table<string, string?>
function M.read(artifact, names, binary)
  local symbols = {}
  if not names[1] then return symbols end
  if artifact:outputs()[2] == "names" then
    local next_symbol = artifact:read("names"):gmatch "(%S+)[^\n]*"
    for _, name in ipairs(names) do
      symbols[name] = next_symbol()
    end
    return symbols
  end
  for i, name in ipairs(names) do
    local _, last = binary:find(("kiln_symbol_%d_ "):format(i), 1, true)
    symbols[name] = last and binary:match("^%Z+", last + 1)
      or unrecorded_symbol(name, artifact.log .. binary)
  end
  return symbols
end

--- Tells whether PTX, or an AMD code object, has a kernel with a certain symbol.
---@param binary string
---@param symbol string?
---@return boolean
function M.has_entry(binary, symbol)
  if not symbol then return false end
  local found = binary:find(".entry " .. symbol .. "(", 1, true)
    or binary:find("\0" .. symbol .. ".kd\0", 1, true)
  return found ~= nil
end

return M
