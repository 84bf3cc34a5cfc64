-- A package's header, code and assembly. A user's text gets into them only through `literal`, or as
-- a name that has been checked.
local constants = require "kiln.plugins.package.constants"
local kiln = require "kiln"

local M = {}

---@class kiln.PackageCode
---@field header string
---@field code string C, which includes the header
---@field assembly string
---@field files table<string, string|kiln.File> the images, which the assembly includes
---@field parts string[] all that it includes

local FOLDER = kiln.plugin_file "package/"
local OWN_FUNCTIONS = { "open", "close", "constant", "metadata", "image", "contents" }
local BLOB_NAMES = { beside = "BESIDE", mapped = "MAPPED" }
local SEAL_SIZE = 32

--- A C string. Three octal digits never run on into what follows, and "?" could begin a trigraph.
---@param text string?
---@return string
local function literal(text)
  if not text then return "NULL" end
  return '"'
    .. text:gsub("[^A-Za-z0-9 _.,:()<>{}=+*/-]", function(character)
      return ("\\%03o"):format(character:byte())
    end)
    .. '"'
end

--- An initialiser. Strings are C already.
---@param values (string|number|boolean)[]
---@return string
local function braced(values)
  local words = {}
  for i, value in ipairs(values) do
    words[i] = type(value) == "number" and ("%d"):format(value) or tostring(value)
  end
  return "{" .. table.concat(words, ", ") .. "}"
end

---@param numbers integer[]
---@return string
local function number_list(numbers)
  return numbers[1] and "(const int64_t[])" .. braced(numbers) or "NULL"
end

---@param file string
---@param name string the package's
---@return string
local function template(file, name)
  local text = kiln.files.read(FOLDER .. file):gsub('"package%.h"', '"@PACKAGE@.h"')
  text = text:gsub("%f[%w_]PACKAGE_", "@PACKAGE@_"):gsub("PACKAGE_H", "@PACKAGE@_H")
  return (text:gsub("@PACKAGE@", name))
end

---@param whole kiln.Package
---@return string
local function header(whole)
  local lines, owners = { whole.request.declarations:match ".+" }, {}
  for _, name in ipairs(OWN_FUNCTIONS) do
    owners[whole.name .. "_" .. name] = "the package itself"
  end
  for _, kernel in ipairs(whole.hosts) do
    for _, export in ipairs(kernel.exports) do
      if owners[export.to] then
        local format = "package: %s and %s would both define %s: rename a kernel"
        kiln.fail("usage", format, owners[export.to], kernel.what, export.to)
      end
      owners[export.to], lines[#lines + 1] = kernel.what, export.prototype
    end
  end
  return (
    template("package.h", whole.name):gsub("/%* @DECLARATIONS@ %*/", function()
      return table.concat(lines, "\n")
    end)
  )
end

--- What is being written.
---@class kiln.PackageWriter
---@field name string
---@field c string[]
---@field assembly string[]
---@field parts string[]
---@field files table<string, kiln.File>

--- Defines a symbol that only the package sees.
---@param out kiln.PackageWriter
---@param symbol string
---@param section string a directive
---@param content string directives, before a NUL
local function define(out, symbol, section, content)
  local text = "  %s\n  .balign 64\n  .globl @\n  .hidden @\n@:\n%s  .byte 0\n"
  table.insert(out.assembly, (text:gsub("@", symbol):format(section, content)))
end

--- Links a file in, with a NUL after it.
---@param out kiln.PackageWriter
---@param part string
---@param size integer
---@param is_writable? boolean
---@return string symbol
local function embed(out, part, size, is_writable)
  local symbol = ("kiln_part_%d_of_%s"):format(#out.parts + 1, out.name)
  local section = is_writable and ".data" or ".section .rodata"
  local bytes = size > 0 and ('  .incbin "%s", 0, %d\n'):format(part, size) or ""
  define(out, symbol, section, bytes)
  table.insert(out.c, ("extern %schar %s[];"):format(is_writable and "" or "const ", symbol))
  table.insert(out.parts, part)
  return symbol
end

--- An array with an empty row at its end, since C has no empty arrays.
---@param out kiln.PackageWriter
---@param declaration string
---@param rows table[]
local function array(out, declaration, rows)
  table.insert(out.c, ("\nstatic %s[] = {"):format(declaration))
  for _, row in ipairs(rows) do
    table.insert(out.c, "  " .. braced(row) .. ",")
  end
  table.insert(out.c, "  {0}\n};\n")
end

---@param out kiln.PackageWriter
---@param whole kiln.Package
local function write_constants(out, whole)
  local rows, placements = {}, {}
  for i, each in ipairs(whole.constants) do
    local is_writable = each.place == "writable"
    local data = each.offset and "NULL" or embed(out, each.part, each.size, is_writable)
    local writable, shape = is_writable and data or "NULL", number_list(each.shape)
    rows[i] =
      { literal(each.name), data, writable, each.size, literal(each.type), #each.shape, shape }
    placements[#placements + 1] = each.offset
      and { ("&constants[%d]"):format(i - 1), BLOB_NAMES[each.place], each.offset }
  end
  array(out, "kiln_package_constant constants", rows)
  array(out, "const placement placements", placements)
end

---@param image kiln.PackagedImage
---@param entry kiln.PackagedEntry
---@param data string
---@return table
local function image_row(image, entry, data)
  -- stylua: ignore
  return {
    literal(image.kernel), literal(entry.name), literal(image.arch), data, image.size,
    literal(entry.symbol), literal(entry.signature), #entry.sizes, number_list(entry.sizes),
    braced(entry.block), entry.shared, entry.cluster or 1, entry.scratch or 0,
    entry.cooperative or false, literal(image.details),
  }
end

---@param out kiln.PackageWriter
---@param whole kiln.Package
---@return integer count
local function write_images(out, whole)
  local rows = {}
  for i, image in ipairs(whole.images) do
    local part = ("%s-parts/image-%d"):format(whole.name, i)
    local data = embed(out, part, image.size)
    out.files[part] = image.file
    for _, entry in ipairs(image.entries) do
      rows[#rows + 1] = image_row(image, entry, data)
    end
  end
  array(out, "const kiln_package_image images", rows)
  return #rows
end

---@param out kiln.PackageWriter
---@param whole kiln.Package
local function write_descriptions(out, whole)
  local demands, origins, notes = {}, {}, {}
  for i, kernel in ipairs(whole.hosts) do
    local format = 'extern __attribute__((visibility("hidden"))) const feature %s[];'
    table.insert(out.c, format:format(kernel.needs))
    demands[i] = { literal(kernel.name), kernel.needs }
  end
  for i, each in ipairs(whole.origins) do
    origins[i] =
      { literal(each.kernel), literal(each.backend), literal(each.key), literal(each.target) }
  end
  for i, note in ipairs(whole.metadata) do
    notes[i] = { literal(note[1]), literal(note[2]), #note[2] }
  end
  array(out, "const demand demands", demands)
  array(out, "const kiln_package_origin origins", origins)
  array(out, "const kiln_package_note notes", notes)
end

--- One byte stands for the mapped constants until the library has been linked.
---@param out kiln.PackageWriter
---@return string symbol
local function placeholder(out)
  local symbol = "kiln_constants_of_" .. out.name
  define(out, symbol, ('.section %s, "a"'):format(constants.SECTION), "")
  table.insert(out.c, ("extern char %s[];"):format(symbol))
  return symbol
end

---@param out kiln.PackageWriter
---@param blob kiln.PackagedBlob?
---@param is_in_library? boolean
---@return string
local function blob_row(out, blob, is_in_library)
  return braced {
    blob and embed(out, blob.seal, SEAL_SIZE) or "NULL",
    blob and blob.size or 0,
    blob and is_in_library and placeholder(out) or "NULL",
    "NULL",
  }
end

---@param whole kiln.Package
---@return kiln.PackageCode
function M.all(whole)
  local out = { name = whole.name, assembly = {}, parts = {}, files = {} }
  out.c = { template("runtime.c", whole.name) }
  write_constants(out, whole)
  write_descriptions(out, whole)
  -- stylua: ignore
  local contents = braced {
    "KILN_PACKAGE_FORMAT", literal(whole.name), literal(kiln.version),
    "constants", #whole.constants, "images", write_images(out, whole),
    "origins", #whole.origins, "notes", #whole.metadata,
  }
  local blobs =
    braced { blob_row(out, whole.blobs.beside), blob_row(out, whole.blobs.mapped, true) }
  local format = "static struct tables tables = {\n  %s,\n  demands, placements, %s\n};\n"
  table.insert(out.c, format:format(contents, blobs))
  table.insert(out.assembly, '  .section .note.GNU-stack, "", %progbits\n')
  return {
    header = header(whole),
    code = table.concat(out.c, "\n"),
    assembly = table.concat(out.assembly, "\n"),
    files = out.files,
    parts = out.parts,
  }
end

return M
