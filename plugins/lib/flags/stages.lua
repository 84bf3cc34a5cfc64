-- Says which stage of a build a compiler flag affects. Only flags that are known to read and write
-- nothing else are listed. A build can be split into stages, for a precompiled header or for
-- distcc, only if all its flags are listed here.
local set_of = require("kiln.plugins.lib.flags.syntax").set_of

local M = {}

--- A "local" flag is for compiling too, but would not mean the same on another machine.
---@alias kiln.Stage "preprocess"|"compile"|"local"|"link"

local BY_NAME = {
  preprocess = set_of [[
    -D -U -I -iquote -isystem -idirafter -iprefix -iwithprefix -iwithprefixbefore -isysroot
    --sysroot -include -imacros -nostdinc -nostdinc++ -stdlib= -undef
    -fno-canonical-system-headers
  ]],
  compile = set_of [[
    -std= -ansi -pedantic -pedantic-errors -w -pthread --param -g -g0 -g1 -g2 -g3 -ggdb -ggdb1
    -ggdb2 -ggdb3 -gdwarf -gdwarf-2 -gdwarf-3 -gdwarf-4 -gdwarf-5 -gline-tables-only
    -gcolumn-info -gno-column-info -gz -gz= -O -O0 -O1 -O2 -O3 -Os -Oz -Og -Ofast
  ]],
  ["local"] = set_of [[
    -target -pipe -H -flto -flto= -fno-lto -ffat-lto-objects -fno-ident -Wa, -Xassembler
  ]],
  link = set_of [[
    -l -L -Wl, -Xlinker -z -u -e -T -s -shared -pie -no-pie -rdynamic -fuse-ld= -static -static-pie
    -static-libgcc -static-libstdc++ -nostdlib -nostdlib++ -nodefaultlibs -nostartfiles
  ]],
}

-- Each name is a flag -fNAME or -fno-NAME that changes only the language, the code or diagnostics.
local FEATURES = set_of [[
  PIC pic PIE pie plt common gnu-unique semantic-interposition visibility= visibility-inlines-hidden
  function-sections data-sections tls-model= omit-frame-pointer unwind-tables
  asynchronous-unwind-tables stack-protector stack-protector-strong stack-protector-all
  stack-clash-protection cf-protection cf-protection= trivial-auto-var-init=
  sanitize= sanitize-recover sanitize-recover= sanitize-trap= sanitize-address-use-after-scope
  fast-math math-errno trapping-math rounding-math signaling-nans signed-zeros finite-math-only
  unsafe-math-optimizations associative-math reciprocal-math approx-func cx-limited-range
  fp-contract= fp-model= excess-precision= denormal-fp-math= single-precision-constant veclib=
  strict-aliasing strict-overflow wrapv trapv delete-null-pointer-checks signed-char unsigned-char
  short-enums builtin freestanding gnu89-inline lax-vector-conversions openmp openmp= openmp-simd
  exceptions non-call-exceptions rtti threadsafe-statics permissive coroutines concepts char8_t
  sized-deallocation aligned-new elide-constructors access-control abi-version= template-depth=
  constexpr-depth= constexpr-steps= constexpr-ops-limit= constexpr-loop-limit= bracket-depth=
  inline inline-functions inline-limit= unroll-loops unroll-all-loops peel-loops unswitch-loops
  split-loops loop-interchange loop-unroll-and-jam prefetch-loop-arrays predictive-commoning
  vectorize slp-vectorize tree-vectorize tree-loop-vectorize tree-slp-vectorize vect-cost-model=
  tree-loop-distribute-patterns tree-loop-if-convert tree-pre gcse ivopts ipa-pta ipa-cp-clone
  schedule-insns schedule-insns2 sched-pressure rename-registers jump-tables optimize-sibling-calls
  merge-all-constants align-functions align-functions= align-loops align-loops= align-jumps=
  diagnostics-color diagnostics-color= color-diagnostics diagnostics-show-option message-length=
  max-errors= error-limit= template-backtrace-limit= pch-instantiate-templates
]]
local PREFIX_MAPS = set_of "-ffile-prefix-map= -fmacro-prefix-map= -fdebug-prefix-map="

--- Tells whether an input is an object or a library, which only the linker reads.
---@param path string
---@return boolean
local function is_linked(path)
  local name = path:match "[^/]*$"
  return (name:find "%.[ao]$" or name:find "%.so$" or name:find "%.so%.[%d.]+$") ~= nil
end

--- Gives a flag's stage, or nil if the flag is unknown or lacks its operand.
---@param flag kiln.Flag
---@return kiln.Stage?
function M.of(flag)
  local name = flag.name
  if flag.kind and not flag.operand then return nil end
  for stage, names in pairs(BY_NAME) do
    if names[name] then return stage end
  end
  if name == "" then return is_linked(flag.operand) and "link" or nil end
  -- A relative prefix could match the name of a file that only a split build has.
  if PREFIX_MAPS[name] then return flag.operand:find "^/" and "compile" or nil end
  local feature = name:match "^%-fno%-(.*)" or name:match "^%-f(.*)"
  local is_warning = name:find "^%-W" and not flag.kind
  if FEATURES[feature] or name:find "^%-fno%-builtin%-" or is_warning then return "compile" end
  return M.is_for_machine(flag) and "compile" or nil
end

--- Tells whether a flag is one of the -m options, which describe the target.
---@param flag kiln.Flag
---@return boolean
function M.is_for_machine(flag)
  return flag.name:find "^%-m." ~= nil
    and not flag.name:find "^%-mllvm"
    and not flag.name:find "^%-module"
end

return M
