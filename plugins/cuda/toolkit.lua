-- Finds the CUDA toolkit, the compilers in it, and CUTLASS. A toolkit may come from NVIDIA's
-- installer, a distribution or pip, and each lays its files out differently.
local kiln = require "kiln"

local M = {}

local NEWEST, OLDEST = 15, 12 -- major versions to look for
local FIRST_USABLE_NVRTC = 12090 -- the first with precompiled headers, a time trace and --no-cache
local REMEDY =
  "install it (pip install 'cuda-toolkit[nvcc,nvrtc,cudart,cccl]'), or set KILN_CUDA_HOME"

---@class kiln.Toolkit
---@field home string the toolkit's folder
---@field nvcc? string the program's path
---@field nvrtc? string the library's path
---@field headers string[] the folders of headers
---@field libraries string[] the folders that may have its libraries

---@param paths string[]
---@return string?
local function first_present(paths)
  for _, path in ipairs(paths) do
    if kiln.files.kind(path) then return path end
  end
  return nil
end

---@param home string
---@return string[]
local function library_folders(home)
  local target = kiln.cpu.arch == "x86_64" and "x86_64" or "sbsa"
  return {
    home .. "/lib64",
    home .. "/lib",
    home .. "/targets/" .. target .. "-linux/lib",
    home .. "/lib/" .. kiln.cpu.arch .. "-linux-gnu",
  }
end

---@param home string
---@return string?
local function find_nvrtc(home)
  local paths = {}
  for _, folder in ipairs(library_folders(home)) do
    for major = NEWEST, OLDEST, -1 do
      paths[#paths + 1] = ("%s/libnvrtc.so.%d"):format(folder, major)
    end
  end
  return first_present(paths)
end

--- Gives an environment variable's value, or nil if it is unset or empty.
---@param name string
---@return string?
local function variable(name)
  return (os.getenv(name) or ""):match ".+"
end

--- Finds the toolkit's folder: the one that is named, or else nvcc's, or else a usual one.
---@return string?
local function find_home()
  local setting = kiln.config.cuda.home --[[@as string?]]
  local named = setting or variable "CUDA_HOME" or variable "CUDA_PATH"
  if named then return kiln.files.absolute(named) end
  local nvcc = kiln.which(variable "CUDACXX" or "nvcc")
  local above_bin = nvcc and nvcc:match "^(.*)/[^/]*/[^/]*$"
  return above_bin or first_present { "/usr/local/cuda", "/opt/cuda" }
end

--- Looks for usable compilers in a folder. Returns nil if it has none.
---@param home string
---@return kiln.Toolkit?
local function inspect(home)
  local toolkit = {
    home = home,
    nvcc = kiln.which(home .. "/bin/nvcc"),
    nvrtc = find_nvrtc(home),
    headers = { home .. "/include", first_present { home .. "/include/cccl" } },
    libraries = library_folders(home),
  }
  local may_be_old = toolkit.nvrtc and toolkit.nvrtc:find "%.12$"
  if may_be_old and M.version(toolkit) < FIRST_USABLE_NVRTC then toolkit.nvrtc = nil end
  return (toolkit.nvcc or toolkit.nvrtc) and toolkit or nil
end

local known = {} ---@type table<string, kiln.Toolkit?> by folder

--- Finds the toolkit, or raises an error. A known toolkit is inspected again if its NVRTC is
--- missing, as after an upgrade.
---@return kiln.Toolkit
function M.find()
  local home = find_home()
  local toolkit = home and known[home]
  if home and not (toolkit and kiln.files.kind(toolkit.nvrtc or "")) then
    toolkit = inspect(home)
    known[home] = toolkit
  end
  local place = home and " in " .. home or ""
  return toolkit or kiln.fail("toolchain", "there is no CUDA toolkit%s: %s", place, REMEDY)
end

--- Finds CUTLASS's folders of headers, in its own tree or in NVIDIA's Python package.
---@return string[]
function M.cutlass_folders()
  local home = kiln.config.cuda.cutlass or variable "CUTLASS_PATH"
  for _, inner in ipairs(home and { "", "/source", "/cutlass_library/source" } or {}) do
    local base = kiln.files.absolute(home .. inner)
    if kiln.files.kind(base .. "/include/cutlass/cutlass.h") then
      return { base .. "/include", base .. "/tools/util/include" }
    end
  end
  local remedy =
    "pip install --no-deps --target DIR nvidia-cutlass, and set KILN_CUDA_CUTLASS to DIR"
  return kiln.fail("toolchain", "CUTLASS's headers are not found: %s", remedy)
end

--- Gives a toolkit's version as CUDA_VERSION has it. Without cuda.h, only the major version is
--- known.
---@param toolkit kiln.Toolkit
---@return integer?
function M.version(toolkit)
  local ok, header = pcall(kiln.files.read, toolkit.home .. "/include/cuda.h")
  local major = toolkit.nvrtc and toolkit.nvrtc:match "%d+$"
  local exact = ok and header:match "#define CUDA_VERSION (%d+)"
  return tonumber(exact or major and major .. "000" or "") --[[@as integer?]]
end

return M
