-- kiln cache: shows what the cache holds, checks it for damage, and evicts entries. Each action
-- returns its report twice: as data for --json, and as lines for people. An action that has partly
-- failed returns the reason too.
local caches = require "kiln.store"
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local counters = require "kiln.store.counters"
local errors = require "kiln.base.errors"
local plain = require "kiln.base.plain"
local report = require "kiln.front.cli.report"
local summaries = require "kiln.engine.explain.summaries"

local M = {}

local CC_BACKEND = "cc" -- The entries of kiln-cc have this backend.
local UNBOUNDED = 2 ^ 53

-- What `show` calls each kind of dependency. core/deps/manifest.h defines the letters.
local DEPENDENCY_KINDS = {
  f = "file",
  d = "folder",
  l = "link",
  a = "absent",
  x = "denied",
  s = "special",
  n = "listing",
  p = "program",
  w = "written",
  o = "closed",
  m = "mode",
  e = "attributes",
  k = "pseudo-file",
  c = "libraries",
}

---@param command table
function M.declare(command)
  command:description("Inspect or maintain the cache."):command_target "action"
  local stats = command:command("stats", "Show the cache's hits, misses, size and limits.")
  stats:flag("-z --zero", "Zero the counts of hits, misses and uncached runs.")
  local list = command:command("list", "List its entries, most recently used first.")
  local show = command:command("show", "Show an entry's outputs, dependencies and log.")
  show:argument("key", "A key, its first six digits or more, or a kernel's name.")
  local verify =
    command:command("verify", "Check the index and every output, and drop what is damaged.")
  local prune = command:command("prune", "Evict the least recently used, down to the limits.")
  prune:option("--max-size", "In place of the setting, such as 1G.")
  prune:option("--max-entries", "In place of the setting.")
  local clear = command:command("clear", "Evict every entry that no live process is using.")
  local flush = command:command("flush", "Wait for kiln-cc's uploads to the remote cache.")
  local push = command:command("push", "Upload whatever the remote cache lacks.")
  for _, action in ipairs { stats, list, show, verify, prune, clear, flush, push } do
    report.declare(action)
  end
end

---@param store kiln.Store
---@param record string
---@return table summary its field names are those of --json, and so are public
local function summarise(store, record)
  local entry = store:describe(record)
  local command, restores
  if entry.backend == CC_BACKEND then
    command, restores = summaries.command(store, entry.key)
  end
  return {
    command = command,
    restores = restores,
    key = core.hex(entry.key),
    backend = entry.backend,
    name = entry.name,
    verdict = entry.status,
    basis = entry.dependency_source,
    bytes = entry.bytes,
    seconds = entry.seconds,
    used = store:last_used(record),
  }
end

---@param cache kiln.Cache
local function require_writable(cache)
  if not cache.writable then errors.raise("system", "the cache %s is read-only", cache.folder) end
end

---@param cache kiln.Cache
---@param max_size number
---@param max_entries number
local function prune(cache, max_size, max_entries)
  if cache.store:prune(max_size, max_entries) then return end
  local format = "cannot write the index in %s: is the disk full, or one of its users stopped?"
  errors.raise("system", format, cache.folder)
end

---@type table<string, fun(cache: kiln.Cache, arguments: table): table, string[], string?>
local actions = {}

--- Returns the bytes in each tool cache, over all its folders (core/store/tool_cache.h).
---@param store kiln.Store
---@return table<string, number> sizes by name
local function tool_cache_sizes(store)
  local sizes = {}
  for _, record in ipairs(core.decode(store:records(nil, true))) do
    local entry = store:describe(record)
    if entry.backend == "tool cache" then
      sizes[entry.name] = (sizes[entry.name] or 0) + entry.bytes
    end
  end
  return sizes
end

---@param seconds number
---@return string
local function duration(seconds)
  if seconds < 60 then return ("%.1f s"):format(seconds) end
  if seconds < 3600 then return ("%d min %d s"):format(seconds / 60, seconds % 60) end
  return ("%d h %d min"):format(seconds / 3600, seconds % 3600 / 60)
end

---@param counts kiln.CacheCounts
---@return string[]
local function count_lines(counts)
  local hits = ("hits     %d"):format(counts.hits)
  if counts.hit_rate then
    hits = ("%s of %d (%.1f%%)"):format(hits, counts.hits + counts.misses, 100 * counts.hit_rate)
  end
  if counts.remote_hits > 0 then
    hits = ("%s: %d local, %d remote"):format(hits, counts.local_hits, counts.remote_hits)
  end
  local lines = {
    "zeroed   " .. (counts.zeroed and os.date("%F %T", counts.zeroed) or "never"),
    hits,
    ("misses   %d"):format(counts.misses),
    "saved    " .. duration(counts.time_saved),
    ("uncached %d"):format(counts.uncached),
  }
  for _, each in ipairs(counts.reasons) do
    table.insert(lines, ("         %d: %s"):format(each.count, each.reason))
  end
  if counts.remote_error then
    table.insert(lines, ("errors   %d: %s"):format(counts.remote_errors, counts.remote_error))
  end
  return lines
end

---@param cache kiln.Cache
local function zero_counters(cache)
  require_writable(cache)
  local ok, reason = counters.zero(cache)
  if not ok then
    errors.raise("system", "cannot zero the counts in %s: %s", cache.folder, reason)
  end
end

function actions.stats(cache, arguments)
  if arguments.zero then zero_counters(cache) end
  local stats = counters.read(cache) ---@type table
  stats.folder = cache.folder
  stats.bytes, stats.entries = cache.store:totals()
  stats.max_entries = config.values.max_entries
  stats.max_size = config.values.max_size
  local lines = core.flatten {
    "folder   " .. cache.folder,
    count_lines(stats),
    ("entries  %d of %d"):format(stats.entries, stats.max_entries),
    ("size     %s of %s"):format(report.size(stats.bytes), report.size(stats.max_size)),
  }
  local sizes = tool_cache_sizes(cache.store)
  stats.tool_caches = next(sizes) and sizes or nil
  for _, name in ipairs(plain.sorted_keys(sizes)) do
    table.insert(lines, ("         %s in the tool cache %s"):format(report.size(sizes[name]), name))
  end
  return stats, lines
end

function actions.list(cache)
  local list, lines = {}, {}
  for i, record in ipairs(core.decode(cache.store:records())) do
    list[i] = summarise(cache.store, record)
  end
  table.sort(list, function(a, b)
    return a.used > b.used
  end)
  for i, entry in ipairs(list) do
    local used = os.date("%F %R", entry.used)
    local size = report.size(entry.bytes)
    local format = "%.12s  %s  %9s  %-7s  %-8s %s"
    lines[i] = format:format(entry.key, used, size, entry.verdict, entry.backend, entry.name)
    if entry.command then lines[i] = lines[i] .. ": " .. entry.command end
    if entry.restores and entry.restores[1] then
      lines[i] = lines[i] .. " -> " .. table.concat(entry.restores, " ")
    end
  end
  return list, lines
end

--- Describes one entry in full.
---@param store kiln.Store
---@param record string
---@param lines string[] receives the same description as text
---@return table
local function detail(store, record, lines)
  local shown = summarise(store, record)
  local entry = store:describe(record)
  local function add(label, text)
    lines[#lines + 1] = ("%-8s %s"):format(label, text)
  end
  shown.log = entry.log
  shown.outputs = {}
  shown.inputs = {}
  add("key", shown.key)
  add("kernel", shown.backend .. " " .. shown.name)
  local source = shown.basis == "watched" and "traced" or shown.basis
  add("result", ("%s in %.3f s, %s"):format(shown.verdict, shown.seconds, source))
  shown.commands = summaries.commands(store, entry.key) or {}
  for _, command in ipairs(shown.commands) do
    add("command", command)
  end
  if entry.backend == CC_BACKEND then
    shown.restores = core.decode(store:changes(record))
    for _, path in ipairs(shown.restores) do
      add("restores", path)
    end
  end
  for i, output in ipairs(core.decode(entry.outputs)) do
    local name = unpack(output)
    shown.outputs[i] = entry.folder .. "/" .. name
    add("output", shown.outputs[i])
  end
  for i, dependency in ipairs(core.decode(store:dependencies(record, nil, true))) do
    local path, letter = unpack(dependency)
    shown.inputs[i] = { path = path, kind = DEPENDENCY_KINDS[letter] }
    add(DEPENDENCY_KINDS[letter], path)
  end
  for line in entry.log:gmatch "[^\n]+" do
    add("log", line)
  end
  lines[#lines + 1] = ""
  return shown
end

function actions.show(cache, arguments)
  local list, lines = {}, {}
  local wanted = arguments.key
  for _, record in ipairs(core.decode(cache.store:records())) do
    local entry = cache.store:describe(record)
    if report.matches(wanted, entry) then list[#list + 1] = detail(cache.store, record, lines) end
  end
  if #list == 0 then errors.raise("usage", "no entry has the key or name '%s'", wanted) end
  return list, lines
end

function actions.verify(cache)
  require_writable(cache)
  cache.store:repair()
  local found = { sound = 0, damaged = 0 }
  for _, record in ipairs(core.decode(cache.store:records())) do
    local state = cache.store:verify(record) and "sound" or "damaged"
    found[state] = found[state] + 1
  end
  -- Pruning deletes the damaged entries, and fails if the index could not be repaired.
  prune(cache, UNBOUNDED, UNBOUNDED)
  local line = "rebuilt the index; %d entries are sound, and %d damaged ones were dropped"
  return found, { line:format(found.sound, found.damaged) }
end

--- Prunes a cache, and reports how much was removed.
---@param cache kiln.Cache
---@param max_size number
---@param max_entries number
---@return table
---@return string[]
local function evict(cache, max_size, max_entries)
  require_writable(cache)
  local bytes_before, entries_before = cache.store:totals()
  prune(cache, max_size, max_entries)
  local bytes, entries = cache.store:totals()
  local result = {
    removed = math.max(0, entries_before - entries),
    freed = math.max(0, bytes_before - bytes),
    entries = entries,
    bytes = bytes,
  }
  local line = "removed %d entries (%s); %d remain (%s)"
  return result,
    { line:format(result.removed, report.size(result.freed), entries, report.size(bytes)) }
end

function actions.prune(cache, arguments)
  local settings = config.values
  -- Assigning an option to its setting parses it. An option that was not given changes nothing.
  settings.max_size = arguments.max_size
  settings.max_entries = arguments.max_entries
  return evict(cache, settings.max_size, settings.max_entries)
end

--- The user's private caches take the builds that this cache cannot, so they are cleared too.
function actions.clear(cache)
  local others = {}
  for _, private in ipairs(caches.private_caches()) do
    core.remove(private.repeats)
    local removed = private ~= cache and evict(private, 0, 0).removed or 0
    if removed > 0 then
      table.insert(others, ("removed %d more from %s"):format(removed, private.folder))
    end
  end
  local result, lines = evict(cache, 0, 0)
  core.remove(cache.repeats)
  return result, (core.flatten { lines, others })
end

function actions.flush()
  local settings = require("kiln.remote.settings").current()
  local left = settings and require("kiln.remote.uploads").flush(caches.for_misses(), settings) or 0
  if left > 0 then
    errors.raise("system", "%d results could not be uploaded; see kiln cache stats", left)
  end
  return { left = left }, { "nothing is waiting to be uploaded" }
end

function actions.push()
  return require("kiln.front.cli.push").run()
end

---@param arguments table
function M.run(arguments)
  local data, lines, failure = actions[arguments.action](caches.current(), arguments)
  report.print(arguments, data, lines)
  if failure then errors.raise("system", "%s", failure) end
end

return M
