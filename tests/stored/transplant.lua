-- Copies a cache's compiled entries into the current cache and remote, with only those of their
-- facts that hold on any machine: that /usr is a folder, and which programs PATH gave.
--   transplant.lua CACHE
local caches = require "kiln.store"
local core = require "kiln.base.core"
local remote = require "kiln.remote"

local INPUTS, HINT_SIZE = 4, 8 -- as in core/store/entry.h and core/deps/manifest.h

local from = assert(core.open_store(arg[1], core.helper, false))
local to = caches.current().store

--- Stores the portable part of a set of facts, and gives its id.
local function admit(set)
  local items, kept, without_hints = core.decode(set), {}, {}
  for i = 1, #items, 2 do
    local path, fact = items[i], items[i + 1]
    if path == "/usr" or fact:find "^p" then
      kept[#kept + 1] = core.encode { path, fact }
      local unhinted = fact:sub(1, -HINT_SIZE - 1) .. ("\0"):rep(HINT_SIZE)
      without_hints[#without_hints + 1] = core.encode { path, unhinted }
    end
  end
  assert(to:admit_manifest(table.concat(kept), os.getenv "PATH"))
  return core.hash(table.concat(without_hints))
end

local function transplant(record, key)
  local sets, fields = core.decode(from:export_manifests(record)), core.decode(record)
  assert(#sets == 1, "an entry was built on a precompiled header")
  fields[INPUTS] = { admit(sets[1]) }
  local crate = core.decode(from:pack(record))
  crate[1] = core.encode(fields)
  assert(to:unpack(key, core.encode(crate)))
  remote.share(key, to:describe(core.decode(to:records(key))[1]).variant)
end

for _, record in ipairs(core.decode(from:records())) do
  local entry = from:describe(record)
  if entry.backend ~= "lua" and entry.backend ~= "memo" then transplant(record, entry.key) end
end
