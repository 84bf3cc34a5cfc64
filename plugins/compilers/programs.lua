-- Recognises the programs and libraries of the usual toolchains. A name is not enough, since
-- wrappers take the names of what they wrap. So a program must also be an ELF file that contains
-- a string which the real tool contains. A tool that is too large to search is known by its size.
local M = {}

local CHUNK_BYTES = 128 * 1024
local LARGE_BYTES = 8 * 2 ^ 20

---@class kiln.ToolKind
---@field names string without any target or version
---@field marker? string a string in the program. It must be a message, or a name that is passed
---to a function: a string that is only copied may have been compiled into instructions.
---@field may_be_large? boolean whether a large file passes without the marker

---@type table<string, kiln.ToolKind>
local KINDS = {
  gcc = { names = "gcc g++ cc c++ cpp gfortran", marker = "braced spec" },
  pass = { names = "cc1 cc1plus cc1obj cc1objplus f951 lto1", may_be_large = true },
  collect2 = { names = "collect2", marker = "COLLECT_GCC_OPTIONS" },
  lto = { names = "lto-wrapper", marker = "COLLECT_GCC_OPTIONS" },
  clang = { names = "clang clang++", marker = "CCC_OVERRIDE_OPTIONS", may_be_large = true },
  assembler = { names = "as", marker = "GNU assembler" },
  linker = { names = "ld ld.bfd ld.gold gold", marker = "COLLECT_NO_DEMANGLE" },
  lld = { names = "lld ld.lld", marker = "LLD_IN_TEST", may_be_large = true },
  binutils = { names = "ar ranlib objcopy strip", marker = "bfd_" },
  gcc_ar = { names = "gcc-ar gcc-ranlib", marker = "liblto_plugin" },
  llvm_ar = { names = "llvm-ar llvm-ranlib", marker = "LLVM Archiver", may_be_large = true },
  nvcc = { names = "nvcc", marker = "nvcc.profile", may_be_large = true },
  cuda = { names = "cicc cudafe++ ptxas nvlink fatbinary", marker = "NVIDIA", may_be_large = true },
  shell = { names = "sh dash bash", marker = "OPTIND" },
  launcher = { names = "kiln-cc", marker = "KILN_DEPTH" },
}

--- These kinds make static libraries.
M.ARCHIVERS = { binutils = true, gcc_ar = true, llvm_ar = true }

local LIBRARIES = [[
  ld libc libm libdl librt libpthread libutil libgcc_s libstdc++ libc++ libc++abi libunwind
  libatomic libz libzstd liblzma libgmp libmpfr libmpc libisl libiconv libcharset libbfd libopcodes
  libctf libsframe libjansson libfl liblto_plugin libdep LLVMgold libLLVM libclang libedit libffi
  libtinfo libtinfow libncurses libncursesw libbsd libmd libxml2 libicuuc libicudata libicui18n
  libz3
]]

local is_usual_library = {} ---@type table<string, true>
for name in LIBRARIES:gmatch "%S+" do
  is_usual_library[name] = true
end

local kind_of_name = {} ---@type table<string, string>
for kind, tool in pairs(KINDS) do
  for name in tool.names:gmatch "%S+" do
    kind_of_name[name] = kind
  end
end

--- Gives the kind of tool that a path is named after, as in x86_64-linux-gnu-gcc-12.
---@param path string
---@return string? kind
---@return string? name the tool's own, without the folder, the target or the version
function M.kind_by_name(path)
  local name = path:match("[^/]*$"):gsub("%-[%d.]+$", "")
  while name do
    if kind_of_name[name] then return kind_of_name[name], name end
    name = name:match "^[^-]*%-(.+)"
  end
  return nil
end

---@param file file*
---@param tool kiln.ToolKind
---@return boolean
local function is_genuine(file, tool)
  if file:read(4) ~= "\127ELF" then return false end
  if tool.may_be_large and file:seek "end" >= LARGE_BYTES then return true end
  if not tool.marker then return false end
  -- A program's strings follow its code, so the search runs from the end.
  for finish = file:seek "end", 1, -CHUNK_BYTES do
    file:seek("set", math.max(finish - CHUNK_BYTES, 0))
    if (file:read(CHUNK_BYTES + #tool.marker) or ""):find(tool.marker, 1, true) then return true end
  end
  return false
end

--- Says whether a file name is that of a library which the usual toolchains load.
---@param name string
---@return boolean
function M.is_usual_library(name)
  return is_usual_library[name:match "^[^-.]*"] == true
end

--- Gives the set of the kinds of some programs, or nil if one is not of the usual toolchains.
---@param paths string[] real paths
---@return table<string, true>?
function M.kinds(paths)
  local kinds = {}
  for _, path in ipairs(paths) do
    if not path:find "/ld%-[^/]*%.so[.%d]*$" then
      local kind = M.kind_by_name(path)
      local file = kind and io.open(path, "rb")
      if not (kind and file) then return nil end
      local is_usual = is_genuine(file, KINDS[kind])
      file:close()
      if not is_usual then return nil end
      kinds[kind] = true
    end
  end
  return kinds
end

return M
