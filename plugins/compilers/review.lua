-- Judges a run of kiln-cc after it has ended. A run is "known" if it can have read only the
-- variables that variables.lua lists. A run that is not certainly known has every variable in its
-- key, which costs only cache hits. This file also finds the results that depend on a clock.
local compilers = require "kiln.plugins.compilers.variables"
local options = require "kiln.plugins.compilers.options"
local programs = require "kiln.plugins.compilers.programs"

local M = {}

-- Options that match one of these bring in other code, or read variables that are not listed.
local UNKNOWN_OPTIONS = {
  "%-fplugin",
  "%-fpass%-plugin",
  "%-load%f[^%w]",
  "%-wrapper%s",
  "%%:getenv",
  "%-fmodules",
  "%-fmodule%-mapper",
  "%-flto=jobserver",
  "%-%-driver%-mode=cl",
  "%-%-config[%w-]*[=%s]~",
}
-- clang reads further variables when it compiles for these systems.
local OTHER_SYSTEMS = "apple darwin macos windows msvc scei sie aix zos xcore nec"
-- With one of these a driver prints its PATH, or the names of its temporary files.
local VERBOSE = { "%-v", "%-###", "%-%-verbose", "%-%-?dryrun" }
-- With one of these a tool reports on its own speed or size.
local MEASURING = {
  "%-ftime%-report",
  "%-f?%-?time%-trace",
  "%-fmem%-report",
  "%-fproc%-stat%-report",
  "%-%-?time%f[%s=]",
  "%-%-stat%a*s%f[%s,]",
}

local ARCHIVE_HEADER_BYTES = 60

--- Returns the first match of any of some patterns at the start of an option.
---@param text string options, with white space around each
---@param patterns string[]
---@return string?
local function find_option(text, patterns)
  for _, pattern in ipairs(patterns) do
    local found = text:match("[^%w-](%-?" .. pattern .. ")")
    if found then return found end
  end
  return nil
end

--- Says whether the options make a driver verbose. A flag that is passed on, as in `-Xptxas -v`, is
--- not the driver's.
---@param text string
---@return boolean
local function is_verbose(text)
  local own = text:gsub("%-Xptxas%s+%S+", ""):gsub("%-%-ptxas%-options%s+%S+", "")
  for _, flag in ipairs(VERBOSE) do
    if own:find("%s" .. flag .. "%s") then return true end
  end
  return false
end

---@param text string
---@return boolean
local function targets_other_system(text)
  for target in text:gmatch "%-target[=%s]+(%S+)" do
    for system in OTHER_SYSTEMS:gmatch "%S+" do
      if target:find("%f[%w]" .. system) then return true end
    end
  end
  return false
end

--- Says whether a run may have loaded a library that is not the toolchain's. A linker reads
--- libraries as data too, so there only an option shows that one is a plugin.
---@param run kiln.Run
---@param kinds table<string, true>
---@param text string
---@return boolean
local function has_foreign_code(run, kinds, text)
  for _, name in ipairs(run.libraries) do
    if not programs.is_usual_library(name) then return true end
  end
  for name in text:gmatch "[%s,]%-%-?plugin[%s,=]+([^%s,]+)" do
    if not programs.is_usual_library(name:match "[^/]*$") then return true end
  end
  local links = kinds.linker or kinds.lld
  for _, path in ipairs(run.reads) do
    local is_library = path:find(".so", 1, true) and path:find "%.so[.%d]*$"
    local is_loaded = is_library and (not links or path:find "/bfd%-plugins/")
    if is_loaded and not path:find "/gconv/" then
      if not programs.is_usual_library(path:match "[^/]*$") then return true end
    end
    if path == "/etc/ld.so.preload" then return true end
  end
  return false
end

--- Says whether a run of nvcc can have read only the listed variables. nvcc runs its passes through
--- a shell with little quoting, and its profile can name any variable.
---@param invocation kiln.Invocation
---@param run kiln.Run
---@param text string
---@return boolean
local function is_plain_nvcc(invocation, run, text)
  if programs.kind_by_name(invocation.argv[1]) ~= "nvcc" then return false end
  if text:find "[$`;|&]" or text:find "[%s=:,]~" then return false end
  for _, path in ipairs(run.reads) do
    local profile = path:find "/nvcc%.profile$" and options.read(path) or ""
    if profile:find "`" or profile:find "%$[^(]" or profile:find "=native" then return false end
    for name in profile:gsub("([%w_]+)%s*[+?]=", "$(%1)"):gmatch "%$%((.-)%)" do
      if name ~= "PATH" and not compilers.variable(name, invocation) then return false end
    end
  end
  return true
end

---@param invocation kiln.Invocation
---@param run kiln.Run
---@param kinds table<string, true>
---@param text string all the options
---@return boolean
local function reads_only_listed(invocation, run, kinds, text)
  local variables = invocation.variables
  if (variables.LD_PRELOAD or "") ~= "" or (variables.LD_AUDIT or "") ~= "" then return false end
  if find_option(text, UNKNOWN_OPTIONS) or is_verbose(text) then return false end
  if targets_other_system(text) then return false end
  local is_native = text:find "%-[%w-]+=native" or text:find "%snative%s"
  if is_native and not compilers.depends_on_cpu(invocation) then return false end
  if kinds.lto and run.has_printed then return false end -- It may have warned about MAKEFLAGS.
  if (kinds.shell or kinds.nvcc) and not is_plain_nvcc(invocation, run, text) then return false end
  return not has_foreign_code(run, kinds, text)
end

--- Says whether a static library records when its members were changed.
---@param path string
---@param is_thin boolean whether its members' contents are elsewhere
---@return boolean
local function has_member_times(path, is_thin)
  local file = assert(io.open(path, "rb"))
  local has_times = false
  file:seek("set", #"!<arch>\n")
  for header in file:lines(ARCHIVE_HEADER_BYTES) do
    local time, size = tonumber(header:sub(17, 28)), tonumber(header:sub(49, 58)) or 0
    has_times = has_times or (time or 0) ~= 0
    if not is_thin or header:find "^/%D" then file:seek("cur", size + size % 2) end
  end
  file:close()
  return has_times
end

--- Says why a run's result depends on a clock or on chance, if it does. The stamp of gcc's coverage
--- notes is no reason, as it need only agree with the object that is restored beside them.
---@param run kiln.Run
---@param text string
---@return string?
local function find_uncacheable_reason(run, text)
  local measuring = find_option(text, MEASURING)
  if measuring then return measuring .. " measures the run itself" end
  if text:find("-build-id=uuid", 1, true) then return "--build-id=uuid is new for each link" end
  local has_pch_times = not text:find("-fno-pch-timestamp", 1, true)
  for _, path in ipairs(run.writes) do
    local magic = options.read(path, 8)
    local is_wrapped = magic:find "^\127ELF" and (path:find "%.[pg]ch$" or path:find "%.pcm$")
    if has_pch_times and (magic:find "^CPCH" or is_wrapped) then
      return "clang's precompiled headers hold file times, without -Xclang -fno-pch-timestamp"
    end
    local is_thin = magic == "!<thin>\n"
    if (is_thin or magic == "!<arch>\n") and has_member_times(path, is_thin) then
      return "a static library holds file times, without ar's modifier D"
    end
  end
  if not run.has_succeeded and text:find "%-include%-pch" then
    return "the command failed, perhaps because of the file times in a precompiled header"
  end
  return nil
end

--- An archiver only probes its output's path, but adds to a library that it finds there.
---@param kinds table<string, true>
---@return boolean
local function has_archiver(kinds)
  for kind in pairs(kinds) do
    if programs.ARCHIVERS[kind] then return true end
  end
  return false
end

---@class kiln.Review
---@field is_known boolean
---@field ignores_old_outputs boolean whether it would write the same whatever was at their paths
---@field lists_temporary_folder boolean whether a listing of that folder was only to tidy up
---@field uncacheable_reason? string

---@param invocation kiln.Invocation
---@param run kiln.Run
---@return kiln.Review
function M.review(invocation, run)
  local text = ("\n%s\n%s\n"):format(
    table.concat(invocation.argv, "\n", 2),
    options.hidden(invocation, run)
  )
  local kinds = programs.kinds(run.programs)
  local has_nvcc = false
  for _, path in ipairs(run.programs) do
    has_nvcc = has_nvcc or path:find "/nvcc$" ~= nil
  end
  local is_known = kinds ~= nil and reads_only_listed(invocation, run, kinds, text)
  return {
    is_known = is_known,
    ignores_old_outputs = is_known and not has_archiver(kinds or {}),
    lists_temporary_folder = has_nvcc,
    uncacheable_reason = find_uncacheable_reason(run, text),
  }
end

return M
