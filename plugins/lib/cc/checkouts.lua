-- Says when another checkout of the same files may take a C or C++ request's result.
--
-- kiln itself searches the outputs for literal copies of a checkout's path. But a program can also
-- take the size or a hash of __FILE__, and an optimiser can break it into pieces. So either
-- __FILE__ must be free of the checkout's path, or the preprocessor must show that nothing uses it.
local checkouts = require "kiln.plugins.lib.source.checkouts"
local paths = require "kiln.plugins.lib.flags.paths"
local stages = require "kiln.plugins.lib.flags.stages"
local units = require "kiln.plugins.lib.cc.units"

local M = {}

local NONE = {}

local is_within = paths.is_within

--- Lists all of a unit's flags.
---@param unit kiln.Unit
---@return kiln.Flag[]
local function flags_of(unit)
  local list = { unpack(unit.own_flags.driver) }
  return table.move(unit.flags.driver, 1, #unit.flags.driver, #list + 1, list)
end

--- Says whether a flag may put a path into an output in a form that kiln would not find. An object
--- for link-time optimisation may be compressed.
---@param unit kiln.Unit
---@param flag kiln.Flag
---@return boolean
local function may_hide_path(unit, flag)
  if flag.name:find "^%-flto" then return not units.links(unit.request) end
  if flag.kind == "assembler" and (flag.operand or ""):find "%-g" then return true end
  return not stages.of(flag)
end

--- Lists the folders of a request's files, headers and libraries, each up to any "..".
---@param unit kiln.Unit
---@param request kiln.Request
---@return string[]
local function named_folders(unit, request)
  local folders = {}
  local function add(list, are_files)
    for _, path in ipairs(list or NONE) do
      local folder = path
      if are_files then folder = path:match "^(/.*)/" end
      if folder and not is_within(folder, "/usr") then
        table.insert(folders, ((folder .. "/"):gsub("/%.%./.*", ""):gsub("/+$", "")))
      end
    end
  end
  add({ request.file }, true)
  add(request.include_dirs)
  add(unit.flags.folders)
  add(unit.flags.files, true)
  add(unit.object_names, true)
  return folders
end

--- Guesses the checkout of a request that gives absolute paths. It is the first of their folders,
--- widened to take in those that are near it. A wrong guess costs only a cache miss.
---@param unit kiln.Unit
---@param request kiln.Request
---@return string?
local function guess_folder(unit, request)
  local folders = named_folders(unit, request)
  local guess = folders[1]
  if not guess then return nil end
  local is_in_cwd = request.cwd and is_within(guess, request.cwd)
  local limit = is_in_cwd and request.cwd or guess:match "^(.*)/" or ""
  for _, folder in ipairs(folders) do
    while is_within(folder, limit) and not is_within(folder, guess) do
      guess = guess:match "^(.*)/"
    end
  end
  return guess
end

--- Says whether a unit's compiler has a name that only gcc uses. A compiler that is called cc may
--- be clang.
---@param unit kiln.Unit
---@return boolean
local function is_gcc(unit)
  local program = unit.compiler[#unit.compiler - #unit.own_flags.list]
  return program:find "%f[%w]g[c+][c+][%d.-]*$" ~= nil
end

--- Gives a plan's checkout, or nil if its result is not to be shared.
---@param unit kiln.Unit
---@param request kiln.Request
---@param text? string the source as the caller wrote it
---@return kiln.Checkout?
function M.of(unit, request, text)
  if unit.has_debug_info then return nil end -- Debug information may be compressed.
  for _, flag in ipairs(flags_of(unit)) do
    if may_hide_path(unit, flag) then return nil end
  end
  local guess = unit.relative_to or guess_folder(unit, request)
  if not guess then return nil end
  local mapped = unit.relative_to or paths.mapped_folder(flags_of(unit), guess)
  local folder = mapped or guess
  if checkouts.is_data(folder, request, text, flags_of(unit)) then return nil end
  if mapped and is_gcc(unit) or not unit.has_text then return { folder = folder } end
  if unit.folder then return nil end
  local forbids = mapped and paths.FORBIDS_SIGNATURES or paths.FORBIDS_PATHS
  local proof = { units.compile_step(unit, "/dev/null", forbids) }
  return { folder = folder, proof = proof }
end

return M
