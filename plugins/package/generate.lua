-- Writes a package's header, C code and assembly. The header is package.h with the kernels'
-- prototypes. The code is runtime.c followed by tables that describe the package, whose rows must
-- match the structures of those two files. The assembly includes the binary parts.
--
-- A user's text gets into the code only through `literal`, or as a name that has been checked.
local constants = require "kiln.plugins.package.constants"
local kiln = require "kiln"

local M = {}

---@class kiln.PackageCode
---@field header string
---@field code string C, which includes the header
---@field assembly string
---@field files table<string, string|kiln.File> the images, which the assembly includes
---@field parts string[] the names of all the files that the assembly includes

local FOLDER = kiln.plugin_file "package/"
local OWN_FUNCTIONS = { "open", "close", "constant", "metadata", "image", "contents" }
local BLOB_NAMES = { beside = "BESIDE", mapped = "MAPPED" }
local CHECKSUM_SIZE = 32

--- Writes a C string literal, or NULL. Escapes have three octal digits, so that they never run on
--- into what follows. "?" is escaped too, because it could begin a trigraph.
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

--- Writes a C initialiser.
---@param values (string|number|boolean)[] strings among them are already C code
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

--- Reads package.h or runtime.c, with the package's name in place of the word PACKAGE.
---@param file string
---@param name string the package's name
---@return string
local function template(file, name)
  local text = kiln.files.read(FOLDER .. file):gsub('"package%.h"', '"@PACKAGE@.h"')
  text = text:gsub("%f[%w_]PACKAGE_", "@PACKAGE@_"):gsub("PACKAGE_H", "@PACKAGE@_H")
  return (text:gsub("@PACKAGE@", name))
end

--- Writes the header, and raises an error if two functions would have one name.
---@param contents kiln.Package
---@return string
local function header(contents)
  local lines = { contents.request.declarations:match ".+" }
  local owners = {} -- who defines each function, by its name
  for _, name in ipairs(OWN_FUNCTIONS) do
    owners[contents.name .. "_" .. name] = "the package itself"
  end
  for _, kernel in ipairs(contents.hosts) do
    for _, export in ipairs(kernel.exports) do
      if owners[export.to] then
        local format = "package: %s and %s would both define %s: rename a kernel"
        kiln.fail("usage", format, owners[export.to], kernel.what, export.to)
      end
      owners[export.to] = kernel.what
      lines[#lines + 1] = export.prototype
    end
  end
  return (
    template("package.h", contents.name):gsub("/%* @DECLARATIONS@ %*/", function()
      return table.concat(lines, "\n")
    end)
  )
end

--- The pieces of a kiln.PackageCode, while it is being written.
---@class kiln.PackageWriter
---@field name string
---@field c string[]
---@field assembly string[]
---@field parts string[]
---@field files table<string, kiln.File>

--- Defines a symbol that only the package sees.
---@param out kiln.PackageWriter
---@param symbol string
---@param section string the directive that chooses the section
---@param content string the directives that give the bytes, which a NUL follows
local function define(out, symbol, section, content)
  local text = "  %s\n  .balign 64\n  .globl @\n  .hidden @\n@:\n%s  .byte 0\n"
  table.insert(out.assembly, (text:gsub("@", symbol):format(section, content)))
end

--- Includes a file in the assembly, with a NUL after it, and declares its symbol in C.
---@param out kiln.PackageWriter
---@param part string the file's name in the plan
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

--- Writes a static array. It has an empty row at its end, since C has no empty arrays.
---@param out kiln.PackageWriter
---@param declaration string the element's type and the array's name
---@param rows table[]
local function array(out, declaration, rows)
  table.insert(out.c, ("\nstatic %s[] = {"):format(declaration))
  for _, row in ipairs(rows) do
    table.insert(out.c, "  " .. braced(row) .. ",")
  end
  table.insert(out.c, "  {0}\n};\n")
end

--- Writes the table of constants, and the table that says where in a blob each unlinked one is.
---@param out kiln.PackageWriter
---@param contents kiln.Package
local function write_constants(out, contents)
  local rows = {}
  local placements = {}
  for i, each in ipairs(contents.constants) do
    local is_writable = each.place == "writable"
    local data = each.offset and "NULL" or embed(out, each.part, each.size, is_writable)
    local writable = is_writable and data or "NULL"
    local shape = number_list(each.shape)
    rows[i] =
      { literal(each.name), data, writable, each.size, literal(each.type), #each.shape, shape }
    placements[#placements + 1] = each.offset
      and { ("&constants[%d]"):format(i - 1), BLOB_NAMES[each.place], each.offset }
  end
  array(out, "kiln_package_constant constants", rows)
  array(out, "const placement placements", placements)
end

--- Gives the fields of a kiln_package_image, in order.
---@param image kiln.PackagedImage
---@param entry kiln.PackagedEntry
---@param data string the symbol of the image's bytes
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

--- Writes the table of GPU functions, and returns its length.
---@param out kiln.PackageWriter
---@param contents kiln.Package
---@return integer count
local function write_images(out, contents)
  local rows = {}
  for i, image in ipairs(contents.images) do
    local part = ("%s-parts/image-%d"):format(contents.name, i)
    local data = embed(out, part, image.size)
    out.files[part] = image.file
    for _, entry in ipairs(image.entries) do
      rows[#rows + 1] = image_row(image, entry, data)
    end
  end
  array(out, "const kiln_package_image images", rows)
  return #rows
end

--- Writes the tables of what each kernel needs of the CPU, where it came from, and the metadata.
---@param out kiln.PackageWriter
---@param contents kiln.Package
local function write_descriptions(out, contents)
  local demands = {}
  local origins = {}
  local notes = {}
  for i, kernel in ipairs(contents.hosts) do
    local format = 'extern __attribute__((visibility("hidden"))) const feature %s[];'
    table.insert(out.c, format:format(kernel.needs))
    demands[i] = { literal(kernel.name), kernel.needs }
  end
  for i, each in ipairs(contents.origins) do
    origins[i] =
      { literal(each.kernel), literal(each.backend), literal(each.key), literal(each.target) }
  end
  for i, note in ipairs(contents.metadata) do
    local name, value = unpack(note)
    notes[i] = { literal(name), literal(value), #value }
  end
  array(out, "const demand demands", demands)
  array(out, "const kiln_package_origin origins", origins)
  array(out, "const kiln_package_note notes", notes)
end

--- Defines the one byte that stands for the mapped constants until the library has been linked.
---@param out kiln.PackageWriter
---@return string symbol
local function placeholder(out)
  local symbol = "kiln_constants_of_" .. out.name
  define(out, symbol, ('.section %s, "a"'):format(constants.SECTION), "")
  table.insert(out.c, ("extern char %s[];"):format(symbol))
  return symbol
end

--- Writes the initialiser that describes a blob, or the lack of one.
---@param out kiln.PackageWriter
---@param blob kiln.PackagedBlob?
---@param is_in_library? boolean
---@return string
local function blob_row(out, blob, is_in_library)
  return braced {
    blob and embed(out, blob.checksum, CHECKSUM_SIZE) or "NULL",
    blob and blob.size or 0,
    blob and is_in_library and placeholder(out) or "NULL",
    "NULL",
  }
end

--- Writes all of a package's generated files.
---@param contents kiln.Package
---@return kiln.PackageCode
function M.all(contents)
  local out = { name = contents.name, assembly = {}, parts = {}, files = {} }
  out.c = { template("runtime.c", contents.name) }
  write_constants(out, contents)
  write_descriptions(out, contents)
  -- stylua: ignore
  local description = braced {
    "KILN_PACKAGE_FORMAT", literal(contents.name), literal(kiln.version),
    "constants", #contents.constants, "images", write_images(out, contents),
    "origins", #contents.origins, "notes", #contents.metadata,
  }
  local blobs =
    braced { blob_row(out, contents.blobs.beside), blob_row(out, contents.blobs.mapped, true) }
  local format = "static struct tables tables = {\n  %s,\n  demands, placements, %s\n};\n"
  table.insert(out.c, format:format(description, blobs))
  table.insert(out.assembly, '  .section .note.GNU-stack, "", %progbits\n')
  return {
    header = header(contents),
    code = table.concat(out.c, "\n"),
    assembly = table.concat(out.assembly, "\n"),
    files = out.files,
    parts = out.parts,
  }
end

return M
