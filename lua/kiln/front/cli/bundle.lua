-- kiln bundle: makes and inspects bundles. A bundle is one archive of all the kernels, memos and
-- autotuning winners that a run used, which can serve them on a machine with no toolchain.
-- lua/kiln/bundle implements bundles, and is loaded only when one of these actions runs.
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local files = require "kiln.base.files"
local report = require "kiln.front.cli.report"

local M = {}

local AMBIGUOUS = "%s gave two results, as a file or a variable changed between them. "
  .. "A bundle sees only the request, so give each its own `name`."

--- Each action is given the parsed command line, and the module kiln.bundle.archives.
local ACTIONS = {} ---@type table<string, fun(arguments: table, archives: table): integer?>

---@param command table
function M.declare(command)
  command:description "Record, list, merge and import bundles, which serve with no toolchain."
  command:command_target "action"
  local record = command:command("record", "Run a command, and bundle all that it uses.")
  record:argument "bundle"
  record:argument("words", "The command, after --."):args "+"
  record:option("--misses", "Build another machine's misses too."):count "*"
  local list = command:command("list", "Check a bundle, and show what it holds.")
  list:argument "bundle"
  report.declare(list)
  local merge =
    command:command("merge", "Add all that some bundles hold to another, or to a new one.")
  merge:argument "bundle"
  merge:argument("others"):args "+"
  command:command("import", "Copy a bundle into the cache."):argument "bundle"
  local misses = command:command("misses", "Show the requests that bundles have lacked here.")
  misses:option("-o --output", "Add them to a file, for record --misses.")
  misses:flag("--clear", "Then forget them.")
  report.declare(misses)
end

--- Says which machines can run a bundled kernel.
---@param needs kiln.Needs
---@return string
local function describe_needs(needs)
  local words = { needs.arch and ("%s with %d features"):format(needs.arch, #needs.features) }
  for _, target in pairs(needs.targets) do
    words[#words + 1] = target
  end
  return words[1] and table.concat(words, ", ") or "any machine"
end

--- For each kind of record in a bundle: returns its row in a listing, as data and as text.
local ROWS = {}

---@param record kiln.BundledRequest
function ROWS.requests(record)
  local entry = record.entries[1]
  local row = {
    kind = entry and "entry" or "refusal", -- A request with no entry is a cached failure.
    backend = record.backend,
    name = record.name,
    key = entry and core.hex(entry.key),
    needs = record.needs,
  }
  local name = row.name or (row.key or "kernel"):sub(1, 12)
  return row, ("%s %s, for %s"):format(row.backend, name, describe_needs(record.needs))
end

function ROWS.memos(record)
  return { kind = "memo", key = core.hex(record.key) }, core.hex(record.key):sub(1, 12)
end

function ROWS.winners(record)
  local each = record.winner
  local row = {
    kind = "winner",
    name = each.name,
    problem = each.problem,
    device = each.device,
    key = each.key,
    winner = each.winner,
  }
  return row, ("%s (%s on %s): %s"):format(each.name, each.problem, each.device, each.winner)
end

function ROWS.misses(record)
  local row = { kind = "miss", backend = record.backend, name = record.name }
  return row, ("%s %s"):format(row.backend, row.name or "kernel")
end

---@param arguments table
---@param sources kiln.Archive[]
local function print_contents(arguments, sources)
  local rows, lines = {}, {}
  for _, source in ipairs(sources) do
    for _, kind in ipairs(require("kiln.bundle.records").KINDS) do
      for _, record in ipairs(source:records(kind)) do
        local row, text = ROWS[kind](record)
        rows[#rows + 1] = row
        -- A bundle may come from anyone, so its control characters are kept from the terminal.
        lines[#lines + 1] = ("%-8s %s"):format(row.kind, text):gsub("%c", "?")
      end
    end
  end
  report.print(arguments, rows, lines)
end

---@param archive kiln.Archive
local function print_totals(archive)
  local function count(kind)
    return #(archive.by_kind[kind] or {})
  end
  local format = "kiln: %s holds %d requests, %d memos and %d winners\n"
  io.stderr:write(format:format(archive.path, count "requests", count "memos", count "winners"))
end

--- Runs a command with recording turned on, and raises an error if the command fails.
---@param words string[]
---@param folder string where each kiln process under the command records what it uses
local function run_recorded(words, folder)
  local joined = require("kiln.engine.shell").joined
  local line = ("export KILN_RECORD=%s; exec %s"):format(joined { folder }, joined(words))
  local status = os.execute(line) ---@type any
  if status == 0 or status == true then return end
  errors.raise("system", "%s failed, so no bundle is written", words[1])
end

--- Builds the requests that earlier bundles lacked. A request that fails is reported, and the
--- recording goes on without it.
---@param sources kiln.Archive[] archives of misses
---@param scratch string a folder for the files that those requests read
local function build_misses(sources, scratch)
  local misses = require "kiln.bundle.misses"
  local tasks = require "kiln.async.tasks"
  local builds = {}
  for _, source in ipairs(sources) do
    for _, miss in ipairs(source:records "misses") do
      builds[#builds + 1] = tasks.start(function()
        return misses.submit(miss, scratch, require("kiln.engine").submit):wait()
      end)
    end
  end
  for _, build in ipairs(builds) do
    local _, failure = build:try()
    if failure then
      io.stderr:write(("kiln: an earlier miss cannot be built: %s\n"):format(failure))
    end
  end
  if builds[1] then
    io.stderr:write(("kiln: earlier misses asked for again: %d\n"):format(#builds))
  end
end

--- Records a command, and writes the bundle.
---@param arguments table
---@param archives table
---@param folder string a temporary folder
---@return integer status 1 if something had to be left out
local function record_in(arguments, archives, folder)
  local spool = folder .. "/members"
  local missed = require("kiln.bundle.misses").archives()
  for _, path in ipairs(arguments.misses) do
    table.insert(missed, archives.open(path))
  end
  config.values.patch({ record = spool, compile = "auto" }, build_misses, missed, folder)
  run_recorded(arguments.words, spool)
  local recorded = archives.open_folder(spool)
  if not next(recorded.has) then
    errors.raise("system", "nothing was used, so no bundle is written")
  end
  local omissions = {}
  for _, record in ipairs(recorded:drop_ambiguous()) do
    table.insert(omissions, AMBIGUOUS:format(record.name or ("a request to " .. record.backend)))
  end
  for _, name in ipairs(recorded.by_kind.omissions or {}) do
    table.insert(omissions, recorded:read(name))
  end
  archives.write(arguments.bundle, { recorded })
  print_totals(archives.open(arguments.bundle))
  for _, text in ipairs(omissions) do
    io.stderr:write("kiln: it is not whole: ", text, "\n")
  end
  return omissions[1] and 1 or 0
end

--- Raises an error if recording would overwrite a file of misses. An earlier bundle can be recorded
--- again, but such a file may be the only record of what another machine lacked.
---@param archives table
---@param path string
local function check_no_misses_at(archives, path)
  if not archives.is_at(path) then return end
  local is_sound, earlier = pcall(archives.open, path)
  errors.pass_interrupt(earlier)
  if is_sound and earlier.by_kind.misses then
    errors.raise("usage", "%s holds misses, so it is not replaced: record to another file", path)
  end
end

function ACTIONS.record(arguments, archives)
  local path = files.absolute(arguments.bundle)
  check_no_misses_at(archives, path)
  core.make_parents(path)
  local folder, reason = core.temporary_folder(path .. ".")
  if not folder then return errors.raise("system", "cannot write beside %s: %s", path, reason) end
  local ok, result = pcall(record_in, arguments, archives, folder)
  core.remove(folder)
  if not ok then error(result, 0) end
  return result
end

function ACTIONS.list(arguments, archives)
  local archive = archives.open(arguments.bundle)
  archive:verify()
  print_contents(arguments, { archive })
end

function ACTIONS.merge(arguments, archives)
  local sources = {}
  for i, path in ipairs(arguments.others) do
    sources[i] = archives.open(path)
  end
  archives.add_to(arguments.bundle, sources)
  print_totals(archives.open(arguments.bundle))
end

function ACTIONS.import(arguments, archives)
  local archive = archives.open(arguments.bundle)
  local counts = require "kiln.bundle.imports"(archive)
  local winner_count = require("kiln.tune.winners").import_bundle(archive)
  local format = "imported %d of %d entries, %d memos and %d winners"
  print(format:format(counts.taken, counts.entries, counts.memos, winner_count))
  if counts.taken == counts.entries then return end
  print "The rest were built from other tools or files than these. KILN_BUNDLE would serve them."
end

function ACTIONS.misses(arguments, archives)
  local misses = require "kiln.bundle.misses"
  local kept = misses.archives()
  print_contents(arguments, kept)
  if arguments.output then archives.add_to(arguments.output, kept) end
  if arguments.clear then misses.forget(kept) end
end

---@param arguments table
---@return integer?
function M.run(arguments)
  return ACTIONS[arguments.action](arguments, require "kiln.bundle.archives")
end

return M
