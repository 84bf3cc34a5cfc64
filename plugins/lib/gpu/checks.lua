-- Has the compiler check the signatures that a request declares for its kernels.
local kiln = require "kiln"

local M = {}

-- A driver passes a kernel whatever bytes it is given, so the compiler checks each declared
-- signature against the kernel's own type. Both sides describe a parameter by one number:
--
--   code = 10 * size + class + 1000000 * (the code of the number that it points to, or 0)
--
-- The classes are those of CLASS_CODES. A pointer without a known pointee matches any pointer.
local SIGNATURE_CHECK = [[
#line 1 "the request's functions"
template <class kiln_T> struct kiln_class_ {
  enum { kiln_value = __is_class(kiln_T) || __is_union(kiln_T) ? 4 : 1 };
};
template <class kiln_T> struct kiln_to_ { enum { kiln_value = 0 }; };
template <class kiln_T> struct kiln_to_<const kiln_T> : kiln_to_<kiln_T> {};
#define kiln_to_is_(kiln_T, kiln_A) \
  template <> struct kiln_to_<kiln_T> { enum { kiln_value = sizeof(kiln_T) * 10 + kiln_A }; };
kiln_to_is_(float, 3) kiln_to_is_(double, 3) kiln_to_is_(int, 1) kiln_to_is_(unsigned, 1)
kiln_to_is_(short, 1) kiln_to_is_(long, 1) kiln_to_is_(long long, 1) kiln_to_is_(unsigned short, 1)
kiln_to_is_(unsigned long, 1) kiln_to_is_(unsigned long long, 1)
template <class kiln_T> struct kiln_class_<kiln_T *> {
  enum { kiln_value = 2 + 1000000 * kiln_to_<kiln_T>::kiln_value };
};
template <> struct kiln_class_<float> { enum { kiln_value = 3 }; };
template <> struct kiln_class_<double> { enum { kiln_value = 3 }; };
template <int... kiln_Codes> struct kiln_shape_ {};
template <class... kiln_Ts>
kiln_shape_<(int)sizeof(kiln_Ts) * 10 + kiln_class_<kiln_Ts>::kiln_value...>
__host__ __device__ kiln_shape_of_(void (*)(kiln_Ts...));
template <class kiln_A, class kiln_B> struct kiln_fits_ { enum { kiln_value = 0 }; };
template <> struct kiln_fits_<kiln_shape_<>, kiln_shape_<>> { enum { kiln_value = 1 }; };
template <int kiln_A, int... kiln_As, int kiln_B, int... kiln_Bs>
struct kiln_fits_<kiln_shape_<kiln_A, kiln_As...>, kiln_shape_<kiln_B, kiln_Bs...>> {
  enum { kiln_value = (kiln_A == kiln_B || kiln_A % 1000000 == kiln_B ||
                       kiln_A == kiln_B % 1000000 ||
                       (kiln_A % 10 == 4 && kiln_A / 10 == kiln_B / 10 && kiln_B % 10 == 1)) &&
                 kiln_fits_<kiln_shape_<kiln_As...>, kiln_shape_<kiln_Bs...>>::kiln_value };
};
]]
local CLASS_CODES = { integer = 1, pointer = 2, float = 3, other = 4 }
local POINTEE = 1000000

---@param kind { size: integer, class: string }
---@return integer
local function code_of(kind)
  return kind.size * 10 + CLASS_CODES[kind.class]
end

--- Writes the text that makes the compiler reject a kernel whose signature is not the declared one.
--- An integer may stand for a class of its size, such as __half.
---@param names string[]
---@param functions table<string, string>
---@return string
function M.text(names, functions)
  local lines = {}
  for i, name in ipairs(names) do
    local signature = functions[name]
    local codes = {}
    for j, parameter in ipairs(kiln.device.parameters(name, signature)) do
      codes[j] = code_of(parameter)
        + (parameter.target and POINTEE * code_of(parameter.target) or 0)
    end
    local message = ("the parameters of %s are not those declared: %s")
      :format(name, signature)
      :gsub('[%c"\\]', " ")
    local fits = "kiln_fits_<decltype(kiln_shape_of_(&%s)), kiln_shape_<%s>>::kiln_value"
    local condition = fits:format(name, table.concat(codes, ", "))
    lines[i] = ('static_assert(%s, "%s");\n'):format(condition, message)
  end
  return lines[1] and "\n\n" .. SIGNATURE_CHECK .. table.concat(lines) or ""
end

return M
