-- Decides where each of a package's constants goes, and gives the steps that put it there. A
-- constant may be a model's weights, so its file is never read here; only steps read it.
--
--   linked, writable   linked into the library, as read-only or writable data
--   mapped             added to the shared library after the link, as a segment of its own
--   beside             in the file NAME.constants, which the package maps when it is opened
--
-- The constants of each of the last two places form one "blob", which ends with its checksum.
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
---@field part string the name, in a plan, of the file with its bytes

--- The constants that are mapped from one file.
---@class kiln.PackagedBlob
---@field [integer] kiln.PackagedConstant
---@field size integer without its trailer
---@field checksum string the name, in a plan, of the file with its checksum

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
local LINKED_BY_DEFAULT = 64 * 2 ^ 20
local LINKED_MAX = 2e9
local PACKER = kiln.plugin_file "package/packer.lua"

--- The section that packer.lua fills with the mapped constants.
M.SECTION = ".kiln.constants"
-- This linker script puts the section after all else that is loaded. The gap of a page starts a
-- new segment.
local SCRIPT_NAME = "constants.ld"
local SCRIPT = ([[
SECTIONS {
  %s ALIGN(_end, CONSTANT(MAXPAGESIZE)) + CONSTANT(MAXPAGESIZE) : { KEEP(*(%s)) }
} INSERT BEFORE .comment;
]]):format(M.SECTION, M.SECTION)

---@param path string
---@param what string how errors name the constant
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

--- Fills in a constant's type and shape, and checks them against its size.
---@param constant kiln.PackagedConstant
---@param given table the constant, as the request has it
---@param what string how errors name the constant
local function describe(constant, given, what)
  if given.shape and not given.type then
    kiln.fail("usage", "package: %s has a 'shape', so it needs a 'type'", what)
  end
  if not given.type then return end
  local is_known, dtype = pcall(kiln.dtype, given.type)
  if not is_known then kiln.fail("usage", "package: %s: %s", what, dtype) end
  local shape = given.shape or math.floor(constant.size / dtype.size)
  constant.type = dtype.name
  constant.shape = fields.counts(shape, what .. ": 'shape'")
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

--- Checks and describes one of a request's constants.
---@param request kiln.Request
---@param name string
---@return kiln.PackagedConstant
local function read(request, name)
  local given = request.constants[name]
  local what = ("the constant '%s'"):format(name)
  kiln.util.check_fields("package: " .. what, given, FIELDS)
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

--- Adds a constant to a blob, at the next aligned offset.
---@param blob kiln.PackagedBlob
---@param constant kiln.PackagedConstant
local function append(blob, constant)
  constant.offset = blob.size + -blob.size % ALIGNMENT
  blob.size = constant.offset + constant.size
  blob[#blob + 1] = constant
end

--- Gives each constant a place. One that names none is linked, until the linked ones grow too
--- large.
---@param request kiln.Request
---@return kiln.PackagedConstant[] constants sorted by name
---@return table<string, kiln.PackagedBlob> blobs by place
function M.lay_out(request)
  local list = {}
  local blobs = {}
  local linked = 0
  local elsewhere = request.output == "shared" and "mapped" or "beside"
  for i, name in ipairs(fields.names(request.constants, "constants")) do
    local constant = read(request, name)
    local default_place = linked + constant.size <= LINKED_BY_DEFAULT and "linked" or elsewhere
    local place = constant.place or default_place
    list[i] = constant
    constant.place = place
    constant.part = ("%s-parts/constant-%d"):format(request.name, i)
    if place == "linked" or place == "writable" then
      linked = linked + constant.size
    else
      blobs[place] = blobs[place]
        or { size = 0, checksum = request.name .. "-parts/seal-" .. place }
      append(blobs[place], constant)
    end
  end
  if linked > LINKED_MAX then
    kiln.fail("limit", "package: over 2 GB of constants cannot be linked: place some %s", elsewhere)
  end
  return list, blobs
end

--- Gives a step that runs packer.lua on a blob.
---@param action "seal"|"write"|"embed"
---@param blob kiln.PackagedBlob
---@param target? string the file to write or edit
---@return kiln.Step
local function packer_step(action, blob, target)
  return { kiln.program, "run", PACKER, action, blob.checksum, blob.checksum .. ".list", target }
end

--- Writes the LIST file for packer.lua. A model has more constants than a command line has room
--- for.
---@param blob kiln.PackagedBlob
---@return string
local function listing(blob)
  local rows = {}
  for i, each in ipairs(blob) do
    rows[i] = ("%d %d %s\0"):format(each.offset, each.size, each.file or each.part)
  end
  return table.concat(rows)
end

--- Begins a package's plan. After its steps, each linked constant and each checksum is a file for
--- the assembly to include, and the file of constants beside the library has been written.
---@param contents kiln.Package
---@return { files: table, steps: table, inputs: string[], outputs: string[] }
function M.plan(contents)
  local files = {}
  local inputs = { PACKER }
  local outputs = {}
  local steps = { { "mkdir", "-p", contents.name .. "-parts" } }
  for _, constant in ipairs(contents.constants) do
    files[constant.part] = constant.bytes
    inputs[#inputs + 1] = constant.file
    if constant.file and not constant.offset then
      local program = contents.request.output == "source" and "cp" or { "ln", "-s" }
      steps[#steps + 1] = { program, constant.file, constant.part }
    end
  end
  for _, blob in pairs(contents.blobs) do
    files[blob.checksum .. ".list"] = listing(blob)
  end
  local beside, mapped = contents.blobs.beside, contents.blobs.mapped
  files[SCRIPT_NAME] = mapped and SCRIPT
  steps[#steps + 1] = mapped and packer_step("seal", mapped)
  if beside then
    outputs[1] = contents.name .. ".constants"
    steps[#steps + 1] = packer_step("seal", beside)
    steps[#steps + 1] = packer_step("write", beside, outputs[1])
  end
  return { files = files, steps = steps, inputs = inputs, outputs = outputs }
end

--- Gives the linker flags that make a place for the mapped constants, if there are any.
---@param contents kiln.Package
---@return string[]
function M.link_flags(contents)
  return contents.blobs.mapped and { "-fuse-ld=bfd", "-Wl,-T," .. SCRIPT_NAME } or {}
end

--- Gives the step that adds the mapped constants to a library, if there are any.
---@param contents kiln.Package
---@param library string
---@return kiln.Step?
function M.embed_step(contents, library)
  return contents.blobs.mapped and packer_step("embed", contents.blobs.mapped, library)
end

return M
