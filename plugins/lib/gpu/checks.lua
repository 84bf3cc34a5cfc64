-- A driver passes a kernel whatever bytes it is given, so the compiler is made to check each
-- declared signature against the kernel's own type. This file writes that check, which follows the
-- source. It needs only C++11 and no header, and does not recurse over the parameters, of which
-- there may be more than a compiler's depth allows.
--
-- Both sides describe a type by a code, which is 100 times its size plus its class, or 0 if it is
-- not known. The classes are those of CLASSES.
local kiln = require "kiln"
local types = require "kiln.plugins.lib.gpu.types"

local M = {}

-- The classes with higher numbers than `other` are the floats that C lacks, such as fp16.
local CLASSES = {
  integer = 1,
  pointer = 2,
  float = 3,
  other = 4,
  fp16 = 5,
  bf16 = 6,
  fp8e4nv = 7,
  fp8e4b8 = 8,
  fp8e5 = 9,
  fp8e5b16 = 10,
  fp8e4b15 = 11,
}

-- "$" stands for a prefix that keeps a name from the user's macros. In the functions, $a is the
-- kernel's code and $d the declared one.
--
-- $is         An integer may stand for a structure of its size, and a structure and a narrow float
--             may stand for each other.
-- $points_to  Bytes may be anything. Numbers may be packed in a structure, an address may be held
--             as an integer, and so may a narrow float's bits.
-- $has_lanes  A structure's field x, if it is a number, says what kind of vector that is.
-- $check_     A bad name has no pointer's type. It passes, so that its own error is the only one.
local CHECK = [[
#line 1 "the request's functions"
template <class $T> struct $class_ { enum { $value = __is_enum($T) ? 1 : 4 }; };
template <class $T> struct $class_<$T *> { enum { $value = 2 }; };
#define $in_($n, $T) template <> struct $class_<$T> { enum { $value = $n }; };
$in_(1, bool) $in_(1, char) $in_(1, signed char) $in_(1, unsigned char) $in_(1, short) $in_(1, int)
$in_(1, long) $in_(1, long long) $in_(1, unsigned short) $in_(1, unsigned) $in_(1, unsigned long)
$in_(1, unsigned long long) $in_(3, float) $in_(3, double)
template <class $T, class = void> struct $code_ { enum { $value = 0 }; };
template <> struct $code_<void> { enum { $value = 0 }; };
template <class $T> struct $code_<$T, decltype(void(sizeof($T)))> {
  enum { $value = (int)sizeof($T) * 100 + $class_<$T>::$value };
};
template <class $T, class = void> struct $lane_ { enum { $value = 0 }; };
#ifndef x
template <class $T> struct $lane_<$T, decltype(void(sizeof($T::x)))> : $code_<decltype($T::x)> {};
#endif
@
template <class $T> struct $bare_ { typedef void $type; };
template <class $T> struct $bare_<const volatile $T *> { typedef $T $type; };
template <class $T, unsigned long $n> struct $bare_<const volatile $T (*)[$n]>
  : $bare_<const volatile $T *> {};
constexpr __host__ __device__ bool $is(int $a, int $d) {
  return $a == $d || ($a / 100 == $d / 100 && $a % 100 >= 4 &&
                      ($d % 100 == 1 || $d % 100 == 4 || ($a % 100 == 4 && $d % 100 > 4)));
}
constexpr __host__ __device__ bool $points_to(int $a, int $d) {
  return !$a || !$d || $a == 101 || $is($a, $d) || ($a == 802 && $d == 801) ||
         ($a % 100 >= 4 && $d % 100 == 1) || ($a % 100 == 4 && $d % 100 != 4 && $a > $d) ||
         ($a % 100 == 1 && $d % 100 > 4 && $a / 100 == $d / 100);
}
constexpr __host__ __device__ bool $has_lanes(int $a, int $d) {
  return !$a || !$d || $a == $d || $a % 100 == 4 || ($a % 100 == 1 && $d % 100 > 4);
}
template <int $code, int $target, int $lane> struct $declared_ {};
template <class $T, class $D> struct $fits_;
template <class $T, int $code, int $target, int $lane>
struct $fits_<$T, $declared_<$code, $target, $lane>> {
  enum { $value = $is($code_<$T>::$value, $code) && $has_lanes($lane_<$T>::$value, $lane) };
};
template <class $T, int $target, int $lane> struct $fits_<$T *, $declared_<802, $target, $lane>> {
  typedef typename $bare_<const volatile $T *>::$type $U;
  enum { $value = $points_to($code_<$U>::$value, $target) &&
                  $has_lanes($lane_<$U>::$value, $lane) };
};
template <class $T> struct $fits_<$T *, $declared_<802, 0, 0>> { enum { $value = 1 }; };
template <class $T, int $code, int $target, int $lane>
struct $fits_<$T &, $declared_<$code, $target, $lane>>
  : $fits_<$T *, $declared_<$code, $target, $lane>> {};
template <class $T, int $code, int $target, int $lane>
struct $fits_<$T &&, $declared_<$code, $target, $lane>>
  : $fits_<$T *, $declared_<$code, $target, $lane>> {};
template <bool...> struct $list_ {};
template <class $A, class $B> struct $same_ { enum { $value = 0 }; };
template <class $A> struct $same_<$A, $A> { enum { $value = 1 }; };
template <class... $Ds> struct $signature_ {
  template <class... $Ts> static __host__ __device__
  $same_<$list_<true, $fits_<$Ts, $Ds>::$value != 0 ...>,
         $list_<$fits_<$Ts, $Ds>::$value != 0 ..., true>>
  $of(void (*)($Ts...), int);
  template <class $F> static __host__ __device__ $same_<int, void> $of($F, long);
};
template <class $F, class $S> struct $check_ { enum { $value = 1 }; };
template <class $F, class $S> struct $check_<$F *, $S> : decltype($S::$of(($F *)0, 0)) {};
]]
-- "@" stands for the text about the floats that C lacks, if a signature has one.
local BEFORE_FLOATS, AFTER_FLOATS = CHECK:gsub("%$", "kiln_"):match "^([^@]*)@(.*)$"
local IN_CLASS = "kiln_in_(%d, %s)"
local HAS_LANES = "template <> struct kiln_lane_<%s> { enum { kiln_value = %d }; };"
-- The name is alone in a decltype, so that a compiler says plainly why it stands for no one kernel.
local ASSERTION =
  'static_assert(kiln_check_<decltype(%s), kiln_signature_<%s>>::kiln_value, "%s");\n'

---@param size integer
---@param class string
---@return integer
local function code_of(size, class)
  return size * 100 + CLASSES[class]
end

---@param element string a name that kiln.dtype takes
---@return integer
local function element_code(element)
  local dtype = kiln.dtype(element)
  if not dtype.is_native then return code_of(dtype.size, dtype.name) end
  return code_of(dtype.size, dtype.is_integer and "integer" or "float")
end

--- Writes a parameter as the check takes it: its code, that of what it points to, and its lanes'.
---@param parameter kiln.Parameter
---@return string
local function declared(parameter)
  local vector, target = parameter.vector, parameter.target
  local lane, own = 0, nil -- `own` is the code of a type that C lacks.
  if vector then
    lane = element_code(vector.element)
    own = code_of(kiln.dtype(vector.element).size * vector.lanes, "other")
  elseif parameter.narrow then
    lane = element_code(parameter.narrow.name)
    own = lane
  end
  local code, pointee = code_of(parameter.size, parameter.class), 0
  if parameter.class == "pointer" then
    pointee = own or target and code_of(target.size, target.class) or 0
  else
    code = own or code
  end
  return ("kiln_declared_<%d, %d, %d>"):format(code, pointee, lane)
end

--- Writes the text that tells the floats that C lacks from each other. It declares the structures,
--- because the source need not have included their headers.
---@param backend string
---@return string
local function write_narrow_floats(backend)
  local lines = { backend == "rocm" and IN_CLASS:format(CLASSES.fp16, "_Float16") or nil }
  for _, name in ipairs(kiln.util.sorted_keys(types.STRUCTURES[backend])) do
    local namespace, inner = name:match "^(.*)::(.*)$"
    local declaration = ("struct %s;"):format(inner or name)
    if namespace then declaration = ("namespace %s { %s }"):format(namespace, declaration) end
    local found = types[backend](name)
    local description = found.lanes and HAS_LANES:format(name, element_code(found.element))
      or IN_CLASS:format(CLASSES[found.element], name)
    lines[#lines + 1] = declaration .. " " .. description
  end
  return table.concat(lines, "\n")
end

local narrow_floats = {} ---@type table<string, string> what `write_narrow_floats` gave, by backend

--- Writes the text that makes the compiler reject a kernel whose signature is not the declared one.
---@param backend string "cuda" or "rocm"
---@param kernels kiln.GpuKernel[]
---@return string
function M.text(backend, kernels)
  if not kernels[1] then return "" end
  local lines = {}
  local has_narrow = false
  for i, kernel in ipairs(kernels) do
    local list = {}
    for j, parameter in ipairs(kernel.parameters) do
      list[j] = declared(parameter)
      has_narrow = has_narrow or parameter.narrow ~= nil
    end
    local message = ("the parameters of %s are not those declared: %s")
      :format(kernel.name, kernel.signature)
      :gsub('[%c"\\]', " ")
    lines[i] = ASSERTION:format(kernel.address, table.concat(list, ", "), message)
  end
  local floats = ""
  if has_narrow then
    floats = narrow_floats[backend] or write_narrow_floats(backend)
    narrow_floats[backend] = floats
  end
  return "\n\n" .. BEFORE_FLOATS .. floats .. AFTER_FLOATS .. table.concat(lines)
end

return M
