-- Finding the CUDA toolkit, and NVRTC in it.
local kiln = require "kiln"

local M = {}

local NEWEST, OLDEST = 15, 12 -- major versions to look for

---@class kiln.Toolkit
---@field home string
---@field nvcc? string
---@field nvrtc? string
---@field headers string[]

---@param paths string[]
---@return string?
local function first_present(paths)
  for _, path in ipairs(paths) do
    if kiln.files.kind(path) then return path end
  end
  return nil
end

---@param home string
---@return string?
local function find_nvrtc(home)
  local target = kiln.cpu.arch == "x86_64" and "x86_64" or "sbsa"
  local paths = {}
  for _, folder in ipairs {
    "lib64",
    "lib",
    "targets/" .. target .. "-linux/lib",
    "lib/" .. kiln.cpu.arch .. "-linux-gnu",
  } do
    for major = NEWEST, OLDEST, -1 do
      paths[#paths + 1] = ("%s/%s/libnvrtc.so.%d"):format(home, folder, major)
    end
  end
  return first_present(paths)
end

---@return string?
local function find_home()
  local named = kiln.config.cuda.home
    or (os.getenv "CUDA_HOME" or ""):match ".+"
    or (os.getenv "CUDA_PATH" or ""):match ".+"
  if named then return kiln.files.absolute(named) end
  local nvcc = kiln.which((os.getenv "CUDACXX" or ""):match ".+" or "nvcc")
  return nvcc and nvcc:match "^(.*)/[^/]*/[^/]*$"
    or first_present { "/usr/local/cuda", "/opt/cuda" }
end

local known = {} ---@type table<string, kiln.Toolkit>

--- The toolkit named by the setting, CUDA_HOME or CUDA_PATH; or of the nvcc on PATH.
---@return kiln.Toolkit
function M.find()
  local home = find_home()
  local toolkit = home and known[home]
  if toolkit and kiln.files.kind(toolkit.nvrtc or "") then return toolkit end
  toolkit = home
    and { home = home, nvcc = kiln.which(home .. "/bin/nvcc"), nvrtc = find_nvrtc(home) }
  if not (home and toolkit and (toolkit.nvcc or toolkit.nvrtc)) then
    local remedy =
      "install it (pip install 'cuda-toolkit[nvcc,nvrtc,cudart,cccl]'), or set KILN_CUDA_HOME"
    return kiln.fail(
      "toolchain",
      "there is no CUDA toolkit%s: %s",
      home and " in " .. home or "",
      remedy
    )
  end
  toolkit.headers = { home .. "/include", first_present { home .. "/include/cccl" } }
  known[home] = toolkit
  return toolkit
end

--- As CUDA_VERSION has it.
---@param toolkit kiln.Toolkit
---@return integer?
function M.version(toolkit)
  local ok, header = pcall(kiln.files.read, toolkit.home .. "/include/cuda.h")
  local major = toolkit.nvrtc and toolkit.nvrtc:match "%d+$"
  return tonumber(ok and header:match "#define CUDA_VERSION (%d+)" or major and major * 1000 or "") --[[@as integer?]]
end

return M
