-- Tells kiln-cc which variables the usual toolchains read: gcc, clang, nvcc, their linkers and
-- archivers, and the C library beneath them. review.lua decides whether a run used only those
-- tools.
--
-- These are read too, and are in no list:
--
--   PATH                         The manifest has what it found.
--   TMPDIR TMP TEMP TEMPDIR      They only place temporary files.
--   MAKE MAKEFLAGS               They only spread link-time optimisation over processes.
--   HOME XDG_CACHE_HOME          They place clang's modules, which review.lua does not accept.
local M = {}

-- A variable that can make a silent command print is listed as changing the result.
local NAMES = {
  result = {
    -- The C library and the dynamic loader. gcc puts translated words into debug information.
    [[LANG LANGUAGE LC_ALL LC_ADDRESS LC_COLLATE LC_CTYPE LC_IDENTIFICATION LC_MEASUREMENT
    LC_MESSAGES LC_MONETARY LC_NAME LC_NUMERIC LC_PAPER LC_TELEPHONE LC_TIME LOCPATH NLSPATH
    GCONV_PATH OUTPUT_CHARSET CHARSET TZ TZDIR POSIXLY_CORRECT GLIBC_TUNABLES GLIBCXX_TUNABLES
    MALLOC_CONF]],
    -- The drivers and preprocessors
    [[CPATH C_INCLUDE_PATH CPLUS_INCLUDE_PATH OBJC_INCLUDE_PATH OBJCPLUS_INCLUDE_PATH LIBRARY_PATH
    LPATH COMPILER_PATH SOURCE_DATE_EPOCH DEPENDENCIES_OUTPUT SUNPRO_DEPENDENCIES]],
    -- gcc, with its distributors' patches
    [[GCC_EXEC_PREFIX GCC_COMPARE_DEBUG GCC_ROOT G++_ROOT BINUTILS_ROOT CXX_MODULE_MAPPER
    OFFLOAD_TARGET_NAMES OFFLOAD_TARGET_DEFAULT DEB_BUILD_OPTIONS DEB_GCC_NO_O3
    BUILD_PATH_PREFIX_MAP EXPERIMENTAL_SARIF_SOCKET GCC_DIAGNOSTICS_LOG path_ROOT]],
    -- clang and LLVM. By mistake, LLVM reads a variable called "bar".
    [[CCC_OVERRIDE_OPTIONS RC_DEBUG_OPTIONS RC_DEBUG_PREFIX_MAP ROCM_PATH HIP_PATH
    HIP_DEVICE_LIB_PATH FORCE_CLANG_DIAGNOSTICS_CRASH CLANG_NO_DEFAULT_CONFIG
    CLANG_MODULE_CACHE_PATH CLANG_TOOLCHAIN_PROGRAM_TIMEOUT LIBCLANG_DISABLE_PCH_VALIDATION
    LLVM_OVERRIDE_PRODUCER AS_SECURE_LOG_FILE CONDA_BUILD_SYSROOT CLANG_CRASH_DIAGNOSTICS_DIR
    LLVM_IGNORED_ENV_VAR NO_PKG_METADATA bar]],
    -- Linkers and archivers
    [[GNUTARGET LDEMULATION LIBCTF_DEBUG ELF_PACKAGE_METADATA SYM64_THRESHOLD ZERO_AR_DATE
    OBJECT_MODE FORCE_LLD_DIAGNOSTICS_CRASH]],
    -- nvcc, which takes each name of its profile from the environment, and its passes
    [[TOP INCLUDES SYSTEM_INCLUDES LIBRARIES CICC_PATH CUDAFE_FLAGS PTXAS_FLAGS OCG_FLAGS
    LLVMC_FLAGS LLVMDIS_FLAGS NVASM_FLAGS NVDISASM_FLAGS NVLINK_FLAGS OPENCC_FLAGS _HERE_ _THERE_
    _SPACE_ _TARGET_DIR_ _TARGET_SIZE_ _NVVM_BRANCH_ compiler-bindir NV_NVVM_VERSION USR_INCLUDE
    CUDA_DEVCODE_CACHE CUDA_DEVCODE_PATH CAN_FINALIZE_DEBUG DUMP_KNOBS_TO_FILE]],
    -- The shell that nvcc starts
    "SHELLOPTS BASHOPTS",
  },
  messages = {
    "GCC_COLORS GCC_URLS TERM_URLS GCC_EXTRA_DIAGNOSTIC_OUTPUT COLUMNS NOCOLOR NO_COLOR",
  },
  terminal = { "TERM COLORTERM TERMINFO TERMINFO_DIRS" },
}

-- Any name that begins with one of these words and "_" may change the result.
local FAMILIES = { LD = true, LLD = true, COLLECT = true, NVCC = true, EDG = true, LIBNVVM = true }
local PREFIXES = { "CC_PRINT_", "CC_LOG_", "NVVM", "BASH_FUNC_" }

--- What a variable can change: anything, only what is printed, or only what a terminal is sent.
---@alias kiln.VariableUse "result"|"messages"|"terminal"

local uses = {} ---@type table<string, kiln.VariableUse>
for use, lists in pairs(NAMES) do
  for name in table.concat(lists, " "):gmatch "%S+" do
    uses[name] = use
  end
end

--- Says what a variable can change in a run of the usual toolchains, or nil for nothing.
---@param name string
---@param invocation kiln.Invocation
---@return kiln.VariableUse?
function M.variable(name, invocation)
  if uses[name] then return uses[name] end
  -- Compilers prefer PWD's spelling of the current folder.
  if name == "PWD" then return invocation.variables.PWD ~= invocation.folder and "result" or nil end
  if FAMILIES[name:match "^(%u+)_"] then return "result" end
  for _, prefix in ipairs(PREFIXES) do
    if name:sub(1, #prefix) == prefix then return "result" end
  end
  return nil
end

--- Says whether the arguments ask for code that suits this machine, as -march=native does.
---@param invocation kiln.Invocation
---@return boolean
function M.depends_on_cpu(invocation)
  for _, word in ipairs(invocation.argv) do
    if word == "native" or word:find("=native", 1, true) then return true end
  end
  return false
end

return M
