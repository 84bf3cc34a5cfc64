-- Where each of a package's constants goes. No file of them is read here, whatever its size.
local fields = require "kiln.plugins.package.fields"
local kiln = require "kiln"

local M = {}

---@class kiln.PackagedConstant
---@field name string
---@field place "linked"|"writable"|"beside"|"mapped"
---@field size integer
---@field offset? integer within its blob
---@field type? string
---@field shape integer[]
---@field bytes? string
---@field file? string
---@field part string its name in a plan

--- The constants that are mapped from one file.
---@class kiln.PackagedBlob
---@field [integer] kiln.PackagedConstant
---@field size integer without its trailer
---@field seal string the name in a plan of its digest

local FIELDS = {
  bytes = "string",
  file = "string",
  type = "string",
  shape = "number or table",
  place = "string",
}
local PLACES = { linked = true, writable = true, beside = true, mapped = true }
local ALIGNMENT = 64
-- The assembler and the linker hold what is linked in memory, and code reaches only 2 GiB.
local LINKED_BY_DEFAULT, LINKED_MAX = 64 * 2 ^ 20, 2e9
local PACKER = kiln.plugin_file "package/packer.lua"

--- The section that packer.lua fills with the mapped constants.
M.SECTION = ".kiln.constants"
-- It goes after all else that is loaded, and a gap of a page starts a new segment.
local SCRIPT_NAME = "constants.ld"
local SCRIPT = ([[
SECTIONS {
  %s ALIGN(_end, CONSTANT(MAXPAGESIZE)) + CONSTANT(MAXPAGESIZE) : { KEEP(*(%s)) }
} INSERT BEFORE .comment;
]]):format(M.SECTION, M.SECTION)

---@param path string
---@param what string
---@return integer
local function size_of(path, what)
  local kind = kiln.files.kind(path)
  if kind == "folder" or kind == "special" then
    kiln.fail("usage", "package: %s: %s is not a plain file", what, path)
  end
  local file, reason = io.open(path, "rb")
  if not file then return kiln.fail("usage", "package: %s: cannot read %s", what, reason) end
  local size = file:seek "end"
  file:close()
  return size
end

--- Fills in the type's own name, and its shape if none was given.
---@param constant kiln.PackagedConstant
---@param given table
---@param what string
local function describe(constant, given, what)
  if given.shape and not given.type then
    kiln.fail("usage", "package: %s has a 'shape', so it needs a 'type'", what)
  end
  if not given.type then return end
  local is_known, dtype = pcall(kiln.dtype, given.type)
  if not is_known then kiln.fail("usage", "package: %s: %s", what, dtype) end
  local shape = given.shape or math.floor(constant.size / dtype.size)
  constant.type, constant.shape = dtype.name, fields.counts(shape, what .. ": 'shape'")
  local size = dtype.size
  for _, extent in ipairs(constant.shape) do
    size = size * extent
  end
  if size ~= constant.size then
    local format = "package: %s has %d bytes, but %s[%s] takes %d"
    local extents = table.concat(constant.shape, ", ")
    kiln.fail("usage", format, what, constant.size, dtype.name, extents, size)
  end
end

---@param request kiln.Request
---@param name string
---@return kiln.PackagedConstant
local function read(request, name)
  local given, what = request.constants[name], ("the constant '%s'"):format(name)
  fields.check(given, FIELDS, what)
  if (given.bytes == nil) == (given.file == nil) then
    kiln.fail("usage", "package: %s needs either 'bytes' or 'file'", what)
  elseif given.place and not PLACES[given.place] then
    local hint = kiln.suggest(given.place, PLACES)
    kiln.fail("usage", "package: %s: 'place' cannot be '%s'; %s", what, given.place, hint)
  elseif given.place == "mapped" and request.output ~= "shared" then
    kiln.fail("usage", "package: %s: only a shared library can be mapped; place it beside", what)
  end
  local constant = { name = name, place = given.place, bytes = given.bytes, shape = {} }
  constant.file = given.file and kiln.files.absolute(given.file, request.cwd)
  constant.size = given.bytes and #given.bytes or size_of(constant.file, what)
  describe(constant, given, what)
  return constant
end

---@param blob kiln.PackagedBlob
---@param constant kiln.PackagedConstant
local function append(blob, constant)
  constant.offset = blob.size + -blob.size % ALIGNMENT
  blob[#blob + 1], blob.size = constant, constant.offset + constant.size
end

---@param request kiln.Request
---@return kiln.PackagedConstant[] # by name
---@return table<string, kiln.PackagedBlob> # by place
function M.lay_out(request)
  local list, blobs, linked = {}, {}, 0
  local elsewhere = request.output == "shared" and "mapped" or "beside"
  for i, name in ipairs(fields.names(request.constants, "constants")) do
    local constant = read(request, name)
    local place = constant.place
      or linked + constant.size <= LINKED_BY_DEFAULT and "linked"
      or elsewhere
    list[i], constant.place = constant, place
    constant.part = ("%s-parts/constant-%d"):format(request.name, i)
    if place == "linked" or place == "writable" then
      linked = linked + constant.size
    else
      blobs[place] = blobs[place] or { size = 0, seal = request.name .. "-parts/seal-" .. place }
      append(blobs[place], constant)
    end
  end
  if linked > LINKED_MAX then
    kiln.fail("limit", "package: over 2 GB of constants cannot be linked: place some %s", elsewhere)
  end
  return list, blobs
end

--- A step of packer.lua.
---@param action "seal"|"write"|"embed"
---@param blob kiln.PackagedBlob
---@param target? string
---@return kiln.Step
local function packer_step(action, blob, target)
  return { kiln.program, "run", PACKER, action, blob.seal, blob.seal .. ".list", target }
end

--- What packer.lua reads, since a model has more constants than a command has room for.
---@param blob kiln.PackagedBlob
---@return string
local function listing(blob)
  local rows = {}
  for i, each in ipairs(blob) do
    rows[i] = ("%d %d %s\0"):format(each.offset, each.size, each.file or each.part)
  end
  return table.concat(rows)
end

--- The start of a plan: it has each linked constant as a part, each seal, and the file beside.
---@param whole kiln.Package
---@return { files: table, steps: table, inputs: string[], outputs: string[] }
function M.plan(whole)
  local files, inputs, outputs = {}, { PACKER }, {}
  local steps = { { "mkdir", "-p", whole.name .. "-parts" } }
  for _, constant in ipairs(whole.constants) do
    files[constant.part], inputs[#inputs + 1] = constant.bytes, constant.file
    if constant.file and not constant.offset then
      local program = whole.request.output == "source" and "cp" or { "ln", "-s" }
      steps[#steps + 1] = { program, constant.file, constant.part }
    end
  end
  for _, blob in pairs(whole.blobs) do
    files[blob.seal .. ".list"] = listing(blob)
  end
  local beside, mapped = whole.blobs.beside, whole.blobs.mapped
  files[SCRIPT_NAME] = mapped and SCRIPT
  steps[#steps + 1] = mapped and packer_step("seal", mapped)
  if beside then
    outputs[1] = whole.name .. ".constants"
    steps[#steps + 1] = packer_step("seal", beside)
    steps[#steps + 1] = packer_step("write", beside, outputs[1])
  end
  return { files = files, steps = steps, inputs = inputs, outputs = outputs }
end

--- The flags that make a place for the mapped constants, if there are any.
---@param whole kiln.Package
---@return string[]
function M.link_flags(whole)
  return whole.blobs.mapped and { "-fuse-ld=bfd", "-Wl,-T," .. SCRIPT_NAME } or {}
end

--- The step that adds the mapped constants to a library, if there are any.
---@param whole kiln.Package
---@param library string
---@return kiln.Step?
function M.embed_step(whole, library)
  return whole.blobs.mapped and packer_step("embed", whole.blobs.mapped, library)
end

return M
