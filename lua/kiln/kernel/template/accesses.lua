-- Writes a template's loads and stores. Each turns a list of indices into an offset by the layout's
-- strides, and into a mask that is true within its shape. A store first applies the epilogue, for
-- which it loads the epilogue's other operands at the same indices.
local classes = require "kiln.kernel.jit.classes"
local dtypes = require "kiln.kernel.dtypes"
local epilogues = require "kiln.kernel.template.epilogues"
local errors = require "kiln.base.errors"
local layouts = require "kiln.kernel.template.layouts"
local plain = require "kiln.base.plain"
local ranges = require "kiln.base.ranges"
local render = require "kiln.kernel.template.render"

local M = {}

--- Where a dialect is to load or store one element, or in Triton a block of elements.
---@class kiln.Access
---@field pointer string the variable that points to the memory
---@field type string the type of its elements
---@field offset string code for a 64-bit offset, in elements
---@field mask? string code that says whether the element is within the shape

--- Returns a dimension's stride: a number if that is known, and otherwise code.
---@param state kiln.Rendering
---@param layout kiln.TemplateLayout
---@param dimension integer counted from 1
---@return integer|string
function M.stride(state, layout, dimension)
  local product = 1
  local variables = {}
  for _, factor in ipairs(layouts.stride_factors(layout, dimension)) do
    local size = state.signature:resolve(factor)
    if type(size) == "number" then
      product = product * size
    else
      table.insert(variables, size)
    end
  end
  if not variables[1] then return product end
  if product ~= 1 then table.insert(variables, render.show(state.dialect, product)) end
  if #variables == 1 then return variables[1] end
  return "(" .. table.concat(variables, " * ") .. ")"
end

--- Checks the indices that a template gave, and returns the code for each as a 64-bit integer.
---@param state kiln.Rendering
---@param layout kiln.TemplateLayout
---@param given any an index, or a list of indices
---@return string[]
local function read_indices(state, layout, given)
  local indices = {}
  for i, index in ipairs(type(given) == "table" and given or { given }) do
    if type(index) == "number" and index % 1 > 0 then
      errors.raise("usage", "an index of '%s' cannot be %s", layout.name, index)
    end
    indices[i] = state.dialect.cast(render.show(state.dialect, index), "i64")
  end
  if #indices ~= #layout.shape then
    local format = "'%s' has %d dimensions, and was given %d indices"
    errors.raise("usage", format, layout.name, #layout.shape, #indices)
  end
  return indices
end

--- Returns the access to an argument's element.
---@param state kiln.Rendering
---@param layout kiln.TemplateLayout
---@param indices table<integer, string> by dimension; a dimension that is broadcast has no index
---@param is_masked boolean
---@return kiln.Access
local function new_access(state, layout, indices, is_masked)
  local dialect = state.dialect
  local terms = { layout.offset and "offset_of_" .. layout.name }
  local bounds = {}
  for i, size in ipairs(layout.shape) do
    local index = indices[i]
    if index then
      local stride = M.stride(state, layout, i)
      local count = render.show(dialect, state.signature:resolve(size))
      table.insert(terms, stride == 1 and index or index .. " * " .. render.show(dialect, stride))
      table.insert(bounds, ("(%s >= 0)"):format(index))
      table.insert(bounds, ("(%s < %s)"):format(index, count))
    end
  end
  local access = {
    pointer = state.signature:variable(layout.name),
    type = layout.type,
    offset = terms[1] and table.concat(terms, " + ") or "0",
  }
  if is_masked and bounds[1] then
    access.mask = table.concat(bounds, " " .. dialect.logic["and"] .. " ")
  end
  return access
end

--- Returns the expression that loads an element.
---@param state kiln.Rendering
---@param layout kiln.TemplateLayout
---@param given any an index, or a list of indices
---@param options { masked?: boolean, other?: any, type?: string } the template's
---@return string
function M.load(state, layout, given, options)
  local kind = dtypes.get(options.type or layouts.working_type(layout.type)).name
  local indices = read_indices(state, layout, given)
  local access = new_access(state, layout, indices, options.masked ~= false)
  local code = state.dialect.load(access, kind, render.show(state.dialect, options.other or 0))
  state.types[code] = kind
  return code
end

--- Loads an epilogue's operand at the output's indices. As in NumPy, the last dimensions of the two
--- line up, and a dimension of size 1 is broadcast.
---@param state kiln.Rendering
---@param layout kiln.TemplateLayout the operand's
---@param output kiln.TemplateLayout
---@param indices string[] the output's
---@param is_masked boolean
---@return kiln.Term
local function load_broadcast(state, layout, output, indices, is_masked)
  local skipped = #output.shape - #layout.shape
  if skipped < 0 then
    local format = "the epilogue's '%s' has more dimensions than '%s'"
    errors.raise("usage", format, layout.name, output.name)
  end
  local own_indices = {}
  for i, size in ipairs(layout.shape) do
    if state.signature:resolve(size) ~= 1 then
      own_indices[i] = indices[skipped + i]
      state.signature:require_size(layout, i, output.shape[skipped + i])
    end
  end
  local kind = layouts.working_type(layout.type)
  local access = new_access(state, layout, own_indices, is_masked)
  return { type = kind, code = state.dialect.load(access, kind, "0") }
end

--- Returns the literal for a parameter or a known size that an epilogue uses.
---@param name string
---@param value any
---@return kiln.Term
local function constant_term(name, value)
  if type(value) == "boolean" then return { type = "i64", number = value and 1 or 0 } end
  local is_float = classes.float_type(value) ~= nil
  if is_float then value = tonumber(value) end
  if type(value) ~= "number" or value ~= value or math.abs(value) == math.huge then
    errors.raise("usage", "the epilogue's '%s' is not a finite number", name)
  end
  local is_whole = ranges.is_integer(value) and not plain.is_negative_zero(value)
  return { type = is_whole and not is_float and "i64" or "fp32", number = value }
end

--- Returns the value of a name in an epilogue, or nil if the name is an argument that is memory.
---@param state kiln.Rendering
---@param name string
---@return kiln.Term?
local function scalar_term(state, name)
  local signature = state.signature
  if signature.constants[name] ~= nil then return constant_term(name, signature.constants[name]) end
  if signature.sizes[name] then return { type = "i64", code = signature:variable(name) } end
  if signature.offered[name] == nil then
    local hint = errors.suggest(name, { "value", unpack(plain.sorted_keys(signature.offered)) })
    errors.raise("usage", "the epilogue's '%s' is not defined; %s", name, hint)
  end
  local layout = signature:use(name)
  if layout.shape then return nil end
  return { type = layout.type, code = signature:variable(name) }
end

--- Chooses the type for a stored value that the compiler finds to be neither an integer nor a
--- double: the widest working type among the declared floats. If the output is an integer and so is
--- another argument, or if the dialect cannot ask the compiler, the template must state the type.
---@param state kiln.Rendering
---@param output kiln.TemplateLayout
---@return string
local function narrow_float_type(state, output)
  local widest
  local has_integer_input = false
  for _, layout in ipairs(state.signature.arguments) do
    local is_declared = state.signature.declared[layout.name]
    if is_declared and dtypes.get(layout.type).class == "float" then
      if widest ~= "fp64" then widest = layouts.working_type(layout.type) end
    elseif is_declared and layout ~= output then
      has_integer_input = true
    end
  end
  local is_float = dtypes.get(output.type).class == "float" or not has_integer_input
  if widest and is_float and state.dialect.by_type then return widest end
  local message = 'the epilogue needs the type of what is stored, as in { type = "i32" }'
  return errors.raise("usage", message)
end

--- Returns a name for a variable that no other has in this rendering.
---@param state kiln.Rendering
---@return string
local function new_temporary(state)
  state.temporaries = state.temporaries + 1
  return "kiln_" .. state.temporaries
end

--- Returns a block that computes the indices, applies any epilogue, and stores the result.
---@param state kiln.Rendering
---@param layout kiln.TemplateLayout
---@param given any an index, or a list of indices
---@param value kiln.Term needs a type only if the epilogue uses it
---@param options { masked?: boolean, epilogue?: boolean }
---@return string
local function store_term(state, layout, given, value, options)
  local dialect = state.dialect
  local is_masked = options.masked ~= false
  local statements = {}
  local function let(kind, code)
    local name = new_temporary(state)
    table.insert(statements, dialect.let(name, kind, code))
    return name
  end

  local indices = {}
  for i, index in ipairs(read_indices(state, layout, given)) do
    indices[i] = let("i64", index)
  end
  local code = value.code --[[@as string]]
  local epilogue = options.epilogue ~= false and state.epilogue
  if epilogue then
    local operands = {}
    for _, name in ipairs(epilogue.names) do
      if name == "value" then
        operands[name] = { type = dtypes.get(value.type).name, code = value.code }
      else
        operands[name] = scalar_term(state, name)
          or load_broadcast(state, state.signature:use(name), layout, indices, is_masked)
      end
    end
    code = epilogues.write(epilogue, operands, layout.type, dialect, let)
    state.is_fused = true
  end
  state.signature.written[layout.name] = true
  table.insert(statements, dialect.store(new_access(state, layout, indices, is_masked), code))
  return dialect.block(statements)
end

--- Returns the statement that stores a value. An epilogue needs the value's type, and only the
--- compiler knows the type of code that no helper made. A store of such code is written once for
--- each type that it may have, and the compiler chooses among them.
---@param state kiln.Rendering
---@param layout kiln.TemplateLayout
---@param given any an index, or a list of indices
---@param code string the value
---@param options { masked?: boolean, epilogue?: boolean, type?: string } the template's
---@return string
function M.store(state, layout, given, code, options)
  local epilogue = options.epilogue ~= false and state.epilogue
  local needs_type = epilogue and plain.contains(epilogue.names, "value")
  local known_type = options.type or state.types[code]
  if known_type or not needs_type then
    return store_term(state, layout, given, { type = known_type, code = code }, options)
  end
  local float = narrow_float_type(state, layout)
  local name = new_temporary(state)
  local function store_as(kind)
    return store_term(state, layout, given, { type = kind, code = name }, options)
  end
  return state.dialect.by_type(name, code, store_as "i64", store_as "fp64", store_as(float))
end

return M
