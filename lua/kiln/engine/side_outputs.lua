-- Lets a plan's steps use relative paths as if they ran in the caller's folder. The files that they
-- write besides their outputs, the *side outputs*, are copied there for each request. The caller's
-- files that they look for are linked into the scratch folder. core/runner/side_outputs.h has the
-- format in which an entry keeps both.
--
-- The caller's folder is not in the key, since most builds use nothing there. So a plan first runs
-- with none of the caller's files. If it sought one that exists, it is run again with a link to
-- that file, and so on. Each of these rounds has a key and an entry of its own.
local artifacts = require "kiln.engine.artifacts"
local caches = require "kiln.store"
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local events = require "kiln.base.events"
local files = require "kiln.base.files"
local parts = require "kiln.engine.plan.parts"
local plain = require "kiln.base.plain"
local plans = require "kiln.engine.plan"

local M = {}

local NONE = {}

--- What an entry says of the caller's files.
---@class kiln.SideRecord
---@field is_traced boolean whether the steps were traced
---@field files string[][] the path, the flags `how` and the content of each side output
---@field sought string[] relative paths that were not found
---@field strays string[] relative paths that could not be written, for lack of their folders

---@param source kiln.ArtifactSource
---@return kiln.SideRecord?
local function read(source)
  local outputs = core.decode(source:describe().outputs)
  local name, digest = unpack(outputs[#outputs] or NONE)
  if name ~= artifacts.SIDE_OUTPUTS then return nil end
  local bytes = source.read and source:read(name)
  local reason
  if not bytes then
    bytes, reason = files.read(source:path(name, digest))
  end
  if not bytes then return errors.raise("system", "cannot read the side outputs in %s", reason) end
  local watched, written, sought, strays = unpack(core.decode(bytes))
  return { is_traced = watched ~= "", files = written, sought = sought, strays = strays }
end

---- Putting side outputs in place ----

--- Writes a side output. It is replaced atomically, unless it is appended to or is something like
--- /dev/null.
---@param path string
---@param how string
---@param content string
local function write(path, how, content)
  local kind = core.kind(path)
  if how:find "a" or (kind and kind ~= "file" and kind ~= "program") then
    core.make_parents(path)
    local file = assert(io.open(path, "ab"))
    file:setvbuf "no"
    local _, failure = file:write(content)
    file:close()
    if failure then error(failure, 0) end
  else
    files.write(path, content)
  end
  if how:find "x" then core.make_executable(path) end
end

--- Puts an entry's side outputs in place. A file that cannot be written costs only a warning, since
--- the outputs themselves are sound. A compiler that is given a copy of the request's `file` may
--- make a file of the original's name.
---@param record kiln.SideRecord
---@param request kiln.Request
---@param outcome string
---@return string[]? paths nil if there are none
local function place(record, request, outcome)
  local paths = {}
  for _, file in ipairs(record.files) do
    local name, how, content = unpack(file)
    local path = files.absolute(name, request.cwd)
    local was_written_in_place = how:find "i"
    local ok = true
    local failure
    if path == request.file then
      ok = false
      failure = " it is the request's own file"
    elseif not (was_written_in_place and outcome == "compiled") then
      if was_written_in_place and outcome ~= "bundled" then
        caches.for_misses().store:tell_writers(path)
      end
      ok, failure = pcall(write, path, how, content)
    end
    if ok then
      table.insert(paths, path)
    else
      errors.pass_interrupt(failure)
      local cause = tostring(failure):match "[^:]*$"
      events.warn_of(cause, "the side output %s could not be written:%s", path, cause)
    end
  end
  return paths[1] and paths or nil
end

--- Puts the side outputs of a bundled entry in place.
---@param source kiln.ArtifactSource
---@param request kiln.Request
---@return string[]? paths nil if there are none
function M.serve(source, request)
  local record = read(source)
  return record and place(record, request, "bundled")
end

---- Finding the caller's files ----

--- The rounds of one request.
---@class kiln.Rounds
---@field plan kiln.Plan as the backend gave it
---@field policy kiln.SideOutputs the plan's
---@field links table<string, true> the relative paths that are to lead to the caller's files
---@field folders table<string, true> the relative paths of folders that are to exist
---@field inputs string[] the linked files that no tracer would see the steps use
local Rounds = {}
Rounds.__index = Rounds

--- Begins the rounds for a job whose plan has `side_outputs`.
---@param job kiln.Job
---@return kiln.Rounds
local function rounds_of(job)
  local policy = job.plan.side_outputs
  local rounds = { plan = job.plan, links = {}, folders = {}, inputs = {} }
  rounds.policy = type(policy) == "table" and policy or NONE
  return setmetatable(rounds, Rounds)
end

--- Tells whether one of a path's folders is a link, which then leads to the path too.
---@param path string
---@return boolean
function Rounds:is_behind_link(path)
  for slash in path:gmatch "()/" do
    if self.links[path:sub(1, slash - 1)] then return true end
  end
  return false
end

--- Gives the steps that lay out the caller's files. Nothing is made behind a link, as that would be
--- in the caller's folder.
---@param cwd string?
---@return kiln.Step[]
function Rounds:layout(cwd)
  local folders = {}
  local steps = {}
  for _, folder in ipairs(plain.sorted_keys(self.folders)) do
    if not self:is_behind_link(folder .. "/") then table.insert(folders, folder) end
  end
  if folders[1] then steps[1] = { "mkdir", "-p", "--", folders } end
  for _, path in ipairs(plain.sorted_keys(self.links)) do
    if not self:is_behind_link(path) then
      table.insert(steps, { "ln", "-sT", "--", files.absolute(path, cwd), path })
    end
  end
  return steps
end

---@param plan kiln.Plan
---@return boolean
local function declares_inputs(plan)
  for _, step in ipairs(parts.steps(plan.steps).list) do
    if step.depfiles[1] then return true end
  end
  return plan.check ~= nil or parts.paths(plan.inputs, "/")[1] ~= nil
end

--- Wraps a plan's `shortcut` or `check`, so that its steps come after some others.
---@param first kiln.Step[]
---@param describe function
---@return function
local function preceded_by(first, describe)
  return function(...)
    local given = describe(...)
    if type(given) ~= "table" then return given end
    local copy = plain.copy(given)
    copy.steps = parts.joined_steps(first, given.steps)
    return copy
  end
end

--- Gives the job for the links and folders that are now known.
---@param last kiln.Job
---@return kiln.Job
function Rounds:job(last)
  local given = self.plan
  local layout = self:layout(last.request.cwd)
  local plan = plain.copy(given)
  plan.steps = parts.joined_steps(layout, given.steps)
  -- A plan that declares nothing is not cached without tracing, and must not seem to declare all.
  if declares_inputs(given) then plan.inputs = { given.inputs or NONE, self.inputs } end
  plan.shortcut = given.shortcut and preceded_by(layout, given.shortcut)
  plan.check = given.check and preceded_by(layout, given.check)
  return plans.prepare(plan, last.backend, last.request, last.context)
end

--- Has the next round make the folder of a path, if the caller has that folder.
---@param path string
---@param cwd string?
---@return boolean is_new
function Rounds:add_folder_of(path, cwd)
  local folder = path:match "^(.*[^/])/+[^/]+$"
  if not folder or self.folders[folder] then return false end
  if core.kind(files.absolute(folder, cwd)) ~= "folder" then return false end
  self.folders[folder] = true
  return true
end

--- Has the next round link a path, if the caller has something there that the steps may find.
---@param path string
---@param cwd string?
---@return boolean is_new
function Rounds:add_link(path, cwd)
  -- The work folder and those above it exist already, and cannot be links.
  path = path:gsub("%f[^%z/]%./+", ""):gsub("/+%.?$", "")
  if self.links[path] or ("/" .. path):find "/%.%.?$" then return false end
  if not core.kind(files.absolute(path, cwd)) then return false end
  local may_find = self.policy.may_find
  if may_find and not may_find(path) then return false end
  self.links[path] = true
  self:add_folder_of(path, cwd)
  return true
end

--- Without tracing, the plan's `guesses` stand for the paths that the steps look for. A guess that
--- the steps have written is not an input.
---@param written string[][] as in kiln.SideRecord
---@param cwd string?
---@return boolean is_new
function Rounds:add_guesses(written, cwd)
  local is_written = {}
  for _, file in ipairs(written) do
    is_written[file[1]] = true
  end
  local is_new = false
  for _, path in ipairs(self.policy.guesses or NONE) do
    if self:add_folder_of(path, cwd) then
      is_new = true
    elseif not is_written[path] and self:add_link(path, cwd) then
      table.insert(self.inputs, path)
      is_new = true
    end
  end
  return is_new
end

--- Gives the job of the next round, unless an entry is the request's result.
---@param job kiln.Job
---@param record kiln.SideRecord? that of the job's entry
---@return kiln.Job?
function Rounds:after(job, record)
  if not record then return nil end
  local cwd = job.request.cwd
  local is_new = not record.is_traced and self:add_guesses(record.files, cwd)
  for _, path in ipairs(record.strays) do
    if self:add_folder_of(path, cwd) then is_new = true end
  end
  for _, path in ipairs(record.sought) do
    if self:add_link(path, cwd) then is_new = true end
  end
  -- Many tools probe for a file that they will overwrite anyway. That probe matters only if the
  -- caller's file differs from what the steps would write.
  for _, file in ipairs(record.files) do
    local path, how, content = unpack(file)
    local differs = how:find "p" and files.read(files.absolute(path, cwd), #content + 1) ~= content
    if differs and self:add_link(path, cwd) then is_new = true end
  end
  return is_new and self:job(job) or nil
end

--- Gets a round's entry. A first round that lacks an input fails, and a remote cache has no
--- failures. So where compiling is forbidden, a miss is followed by the round that the plan's
--- guesses suggest.
---@param job kiln.Job
---@param obtain fun(job: kiln.Job): kiln.StoredOutputs?, kiln.Reply?
---@return kiln.Job job the one that the entry is for
---@return kiln.StoredOutputs? outputs
---@return kiln.Reply? reply
function Rounds:obtain(job, obtain)
  local guesses = self.policy.guesses or NONE
  if not guesses[1] then return job, obtain(job) end
  local ok, result, reply = pcall(obtain, job) ---@type boolean, any, any
  if ok then return job, result, reply end
  local is_miss = errors.is_error(result) and result.kind == "miss"
  for _, path in ipairs(is_miss and guesses or NONE) do
    if self:add_link(path, job.request.cwd) then return self:obtain(self:job(job), obtain) end
  end
  error(result, 0)
end

--- Follows a job's rounds as far as the cache has them, and builds nothing.
---@param job kiln.Job
---@param look_up fun(job: kiln.Job): kiln.StoredOutputs
---@return kiln.Job job the first that misses, or else the last
function M.last_job(job, look_up)
  local rounds = rounds_of(job)
  while true do
    local outputs = look_up(job)
    local following = outputs.record and rounds:after(job, read(outputs))
    outputs.pin:release()
    if not following then return job end
    job = following
  end
end

--- Gets the entry of a job's last round, and puts its side outputs in place.
---@param job kiln.Job
---@param obtain fun(job: kiln.Job): kiln.StoredOutputs?, kiln.Reply? gives nothing if the request
---must start again
---@return kiln.Job job the last round's
---@return kiln.StoredOutputs? outputs
---@return kiln.Reply? reply
---@return string[]? paths the side outputs
function M.obtain(job, obtain)
  local rounds = rounds_of(job)
  while true do
    local outputs, reply
    job, outputs, reply = rounds:obtain(job, obtain)
    if not (outputs and reply) then return job end
    local record = read(outputs)
    local following = rounds:after(job, record)
    if not following then
      return job, outputs, reply, record and place(record, job.request, reply.outcome)
    end
    if not job.keep then outputs.store:forget(outputs.record) end
    outputs.pin:release()
    job = following
  end
end

return M
