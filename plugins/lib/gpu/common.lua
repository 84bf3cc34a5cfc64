-- What the GPU backends share: options, source text, and what to make of it.
local flag_reader = require "kiln.plugins.lib.flags"
local kiln = require "kiln"
local sources = require "kiln.plugins.lib.source"

local M = {}

M.folder = kiln.plugin_file "lib/gpu/"

-- A quoted include is first sought beside the staged source, so no user's file may have its name.
M.STAGED = "kiln-staged-source"

-- ccache would hide a compiler's inputs. With PWD so, no scratch path gets into line information.
M.VARIABLES = { CCACHE_DISABLE = "1", PWD = "/proc/self/cwd" }

-- Compared in the compiler with the kernel's own type, since a driver takes any bytes it is given.
local SIGNATURE_CHECK = [[
#line 1 "the request's functions"
template <class kiln_T> struct kiln_class_ {
  enum { kiln_value = __is_class(kiln_T) || __is_union(kiln_T) ? 4 : 1 };
};
template <class kiln_T> struct kiln_to_ { enum { kiln_value = 0 }; };
template <class kiln_T> struct kiln_to_<const kiln_T> : kiln_to_<kiln_T> {};
#define kiln_to_is_(kiln_T, kiln_A) \
  template <> struct kiln_to_<kiln_T> { enum { kiln_value = sizeof(kiln_T) * 10 + kiln_A }; };
kiln_to_is_(float, 3) kiln_to_is_(double, 3) kiln_to_is_(int, 1) kiln_to_is_(unsigned, 1)
kiln_to_is_(short, 1) kiln_to_is_(long, 1) kiln_to_is_(long long, 1) kiln_to_is_(unsigned short, 1)
kiln_to_is_(unsigned long, 1) kiln_to_is_(unsigned long long, 1)
template <class kiln_T> struct kiln_class_<kiln_T *> {
  enum { kiln_value = 2 + 1000000 * kiln_to_<kiln_T>::kiln_value };
};
template <> struct kiln_class_<float> { enum { kiln_value = 3 }; };
template <> struct kiln_class_<double> { enum { kiln_value = 3 }; };
template <int... kiln_Codes> struct kiln_shape_ {};
template <class... kiln_Ts>
kiln_shape_<(int)sizeof(kiln_Ts) * 10 + kiln_class_<kiln_Ts>::kiln_value...>
__host__ __device__ kiln_shape_of_(void (*)(kiln_Ts...));
template <class kiln_A, class kiln_B> struct kiln_fits_ { enum { kiln_value = 0 }; };
template <> struct kiln_fits_<kiln_shape_<>, kiln_shape_<>> { enum { kiln_value = 1 }; };
template <int kiln_A, int... kiln_As, int kiln_B, int... kiln_Bs>
struct kiln_fits_<kiln_shape_<kiln_A, kiln_As...>, kiln_shape_<kiln_B, kiln_Bs...>> {
  enum { kiln_value = (kiln_A == kiln_B || kiln_A % 1000000 == kiln_B ||
                       kiln_A == kiln_B % 1000000 ||
                       (kiln_A % 10 == 4 && kiln_A / 10 == kiln_B / 10 && kiln_B % 10 == 1)) &&
                 kiln_fits_<kiln_shape_<kiln_As...>, kiln_shape_<kiln_Bs...>>::kiln_value };
};
]]
local CLASS_CODES, POINTEE = { integer = 1, pointer = 2, float = 3, other = 4 }, 1000000

---@param kind { size: integer, class: string }
---@return integer
local function code_of(kind)
  return kind.size * 10 + CLASS_CODES[kind.class]
end

---@param extra table<string, kiln.Option>
---@return table<string, kiln.Option>
function M.options(extra)
  local options = kiln.options(
    "cpp",
    "source",
    "file",
    "functions",
    "flags",
    "defaults",
    "defines",
    "include_dirs"
  )
  options.debug = { type = "boolean", doc = "whether to keep line information" }
  options.fast_math = { type = "boolean", doc = "whether to trade accuracy for speed" }
  for name, option in pairs(extra) do
    options[name] = option
  end
  return options
end

--- The options of a compiler that also builds host code.
---@param outputs string[]
---@return table<string, kiln.Option>
function M.host_options(outputs)
  local options = kiln.options("cpp", "lib_dirs", "libs", "objects")
  options.arch = { type = "list", doc = "architectures; by default the current device's" }
  options.compiler =
    { type = "string", doc = "the run-time library, the driver program, or a path" }
  options.output = { type = "string", choices = outputs }
  return options
end

---@param output string?
---@return boolean
function M.is_host_code(output)
  return output == "shared" or output == "object" or output == "executable"
end

--- The names in `functions`, sorted.
---@param request kiln.Request
---@return string[]
function M.kernel_names(request)
  local names = {}
  for name in pairs(not M.is_host_code(request.output) and request.functions or {}) do
    names[#names + 1] = name
  end
  table.sort(names)
  return names
end

--- Text that makes the compiler refuse a kernel whose signature is not the one declared. An integer
--- may stand for a class of its size, such as __half.
---@param request kiln.Request
---@return string
function M.signature_checks(request)
  local lines = {}
  for i, name in ipairs(M.kernel_names(request)) do
    local codes, signature = {}, request.functions[name]
    for j, parameter in ipairs(kiln.device.parameters(name, signature)) do
      codes[j] = code_of(parameter)
        + (parameter.target and POINTEE * code_of(parameter.target) or 0)
    end
    local message = ("the parameters of %s are not those declared: %s")
      :format(name, signature)
      :gsub('[%c"\\]', " ")
    local fits = "kiln_fits_<decltype(kiln_shape_of_(&%s)), kiln_shape_<%s>>::kiln_value"
    local condition = fits:format(name, table.concat(codes, ", "))
    lines[i] = ('static_assert(%s, "%s");\n'):format(condition, message)
  end
  return lines[1] and "\n\n" .. SIGNATURE_CHECK .. table.concat(lines) or ""
end

--- A request's source, its flags, and where it looks for headers.
---@class kiln.GpuUnit
---@field preamble string its macros, as text: the vendors' drivers would hand them to a shell
---@field macros string the same, with no #line after them
---@field origin string a #line that names the source
---@field text string
---@field original? string the text of a `file` that `text` only includes
---@field flags kiln.Flags
---@field folders string[]

---@param defines table?
---@return string
local function macro_lines(defines)
  local lines = {}
  for i, define in ipairs(sources.defines(defines)) do
    local name, value = define:gsub("[\r\n]", " "):match "^([^=]*)=?(.*)$"
    local guard = value:find "\\%s*$" and "/**/" or "" -- It would swallow the next line.
    lines[i] = ("#define %s %s%s\n"):format(name, define:find "=" and value or 1, guard)
  end
  return table.concat(lines)
end

---@param path string
---@return string
local function inclusion_of(path)
  if not path:find '["%c]' then return ('#include "%s"\n'):format(path) end
  M.refuse_unsafe({ path }, "[>%c]", "#include")
  return ("#include <%s>\n"):format(path)
end

---@param request kiln.Request
---@param backend string
---@param file_name string
---@param extra_folders? string[]
---@return kiln.GpuUnit
function M.unit(request, backend, file_name, extra_folders)
  local text, own_folder, original = sources.of(request, backend)
  local macros, origin = macro_lines(request.defines), ('#line 1 "%s"\n'):format(file_name)
  -- These compilers cannot read a source as if from another folder, so they read it where it is.
  if own_folder then text = inclusion_of(request.file) end
  local folders = {}
  for _, list in ipairs { request.include_dirs or {}, extra_folders or {} } do
    for _, folder in ipairs(list) do
      folders[#folders + 1] = folder
    end
  end
  return {
    preamble = macros ~= "" and macros .. origin or "",
    macros = macros,
    origin = origin,
    text = text or "",
    original = own_folder and original,
    flags = flag_reader.read(request.flags or {}, request.cwd),
    folders = folders,
  }
end

--- Has a plan fail if its `file` is compiled where it is, and has changed since it was submitted.
---@param plan kiln.Plan
---@param unit kiln.GpuUnit
---@param request kiln.Request
---@return kiln.Plan
function M.guarded(plan, unit, request)
  if not unit.original then return plan end
  local copy = M.STAGED .. ".submitted"
  local check = { kiln.program, "run", M.folder .. "unchanged.lua", request.file, copy }
  plan.files[copy], plan.shortcut = unit.original, nil
  table.insert(plan.steps, 1, check)
  table.insert(plan.steps, check)
  return plan
end

--- What a CUDA or HIP compiler is given to read.
---@param unit kiln.GpuUnit
---@param request kiln.Request
---@return string
function M.staged_text(unit, request)
  return unit.macros .. unit.origin .. unit.text .. M.signature_checks(request)
end

--- What a request is built for, with its defaults filled in.
---@class kiln.GpuTarget
---@field archs string[]
---@field output string

--- Works out each request's target once, as the current device may change before it is loaded.
---@param resolve fun(request: kiln.Request): kiln.GpuTarget
---@return fun(request: kiln.Request): kiln.GpuTarget
function M.targets(resolve)
  local known = setmetatable({}, { __mode = "k" })
  return function(request)
    known[request] = known[request] or resolve(request)
    return known[request]
  end
end

--- Only the run-time compilers instantiate a template on request, and tell its symbol.
---@param request kiln.Request
---@param tool string
function M.refuse_name_expressions(request, tool)
  for _, name in ipairs(M.kernel_names(request)) do
    if name:find "[^%w_:]" then
      local remedy = "use the run-time compiler, or wrap it in a kernel that is no template"
      kiln.fail("usage", "%s cannot find a kernel by the expression %s: %s", tool, name, remedy)
    end
  end
end

--- The program that a request's `compiler` names.
---@param request kiln.Request
---@return string
function M.named_compiler(request)
  local name = request.compiler
  return kiln.which(name:find "/" and kiln.files.absolute(name, request.cwd) or name)
    or kiln.fail("toolchain", "the compiler %s is not found", name)
end

--- A backend's `jit` field.
---@param kind string
---@param aim fun(request: table, device: kiln.Device) has a request build for a device
---@return kiln.JitBackend
function M.jit(kind, aim)
  return {
    fields = { "header", "block", "shared" },
    keywords = { "block", "shared" },
    target = function()
      return { device = kind, opaque = kind == "opencl" }
    end,
    request = function(variant)
      local request = require("kiln.plugins.lib.jit.gpu").request(kind, variant)
      if variant.device then aim(request, variant.device) end
      return request
    end,
    load = function(artifact, variant)
      return require("kiln.plugins.lib.jit.gpu").load(artifact, variant)
    end,
  }
end

--- A backend's `bundle` field.
---@param target_of fun(request: kiln.Request): kiln.GpuTarget
---@return kiln.Bundling
function M.bundle(target_of)
  return {
    cpu = function(_, request)
      if M.is_host_code(request.output) then return nil end
      return false
    end,
    target = function(request)
      return table.concat(target_of(request).archs, " ")
    end,
    ignores = { "driver" },
  }
end

--- For `kiln doctor`.
---@param backend string
---@return string
function M.describe_devices(backend)
  local ok, devices = pcall(kiln.device.list, backend)
  return ok and #devices .. " devices" or "builds, but cannot run: " .. tostring(devices)
end

---@param prefix string
---@param words string[]
---@return string[]
function M.prefixed(prefix, words)
  local list = {}
  for i, word in ipairs(words) do
    list[i] = prefix .. word
  end
  return list
end

--- nvcc and hipcc paste their arguments into shell commands, and OpenCL's options are one string.
---@param words table nested lists
---@param pattern string of the characters that would not stay text
---@param tool string
function M.refuse_unsafe(words, pattern, tool)
  for _, word in pairs(words) do
    if type(word) == "table" then
      M.refuse_unsafe(word, pattern, tool)
    elseif type(word) == "string" and word:find(pattern) then
      kiln.fail("usage", "%s would misread the '%s' in %s", tool, word:match(pattern), word)
    end
  end
end

--- An NVIDIA device from Hopper on gets the "a" form of its architecture, which has all its
--- instructions.
---@param arch string
---@return string
function M.fullest(arch)
  return arch .. (tonumber(arch:match "%d+") >= 90 and "a" or "")
end

--- The `arch` that was asked for, or else the current device's.
---@param request kiln.Request
---@param backend string
---@param example string
---@param refine? fun(arch: string): string what to make of the device's
---@return string[]
function M.archs(request, backend, example, refine)
  local archs = { unpack(request.arch and request.arch[1] and request.arch or { "native" }) }
  for i, arch in ipairs(archs) do
    if arch == "native" then
      local ok, device = pcall(kiln.device.current, backend)
      local format = '%s\nTo build without a device, name the architecture, as in arch = "%s"'
      if not ok then kiln.fail("device", format, device, example) end
      archs[i] = refine and refine(device.arch) or device.arch
    end
  end
  return archs
end

--- The symbols that a run-time compiler gave to the kernels, by name.
---@param artifact kiln.Artifact
---@return table<string, string>
function M.lowered_names(artifact)
  local symbols, outputs = {}, artifact:outputs()
  for symbol, name in
    (outputs[2] == "names" and artifact:read "names" or ""):gmatch "(%S+) ([^\n]*)"
  do
    symbols[name] = symbol
  end
  return symbols
end

--- The symbol of a kernel in a binary. Only a plain C++ name can be told from its mangling.
---@param name string
---@param binary string
---@return string
function M.find_symbol(name, binary)
  local path = name:gsub("^::", "")
  local mangled = path:gsub("([^:]+):*", function(part)
    return #part .. part:gsub("%p", "%%%0")
  end)
  local pattern = path:find "::" and "_ZN" .. mangled .. "E" or "_ZL?" .. mangled
  return binary:match(pattern .. "[%w_]*") or path:match "[^:]*$"
end

--- Whether PTX, or an AMD code object, has a kernel.
---@param binary string
---@param symbol string
---@return integer?
function M.has_entry(binary, symbol)
  return binary:find(".entry " .. symbol .. "(", 1, true)
    or binary:find("\0" .. symbol .. ".kd\0", 1, true)
end

--- What the artifact of a CUDA or ROCm request loads as.
---@param backend string
---@param artifact kiln.Artifact
---@param request kiln.Request
---@param image table what the driver needs to know of the binary
---@return table
function M.load(backend, artifact, request, image)
  if request.output == "shared" then return kiln.library(artifact:path(), request.functions) end
  if M.is_host_code(request.output) or request.output == "ltoir" then
    kiln.fail(
      "usage",
      "the output %s cannot be loaded: use kiln.build and artifact:path()",
      request.output
    )
  end
  image.bytes = artifact:read()
  local specs, lowered, figures = {}, M.lowered_names(artifact), artifact:metadata().kernels or {}
  for name, signature in pairs(request.functions or {}) do
    specs[name] = { signature = signature, metadata = figures[name] }
    specs[name].symbol = lowered[name]
      or figures[name] and figures[name].symbol
      or M.find_symbol(name, image.bytes)
    local is_unlisted = request.output == "fatbin" and not next(figures) -- Its PTX is compressed.
    if not (figures[name] or is_unlisted or M.has_entry(image.bytes, specs[name].symbol)) then
      kiln.fail("load", "the binary has no kernel '%s': declare it extern \"C\" __global__", name)
    end
  end
  return kiln.device.module(backend, image, specs)
end

return M
