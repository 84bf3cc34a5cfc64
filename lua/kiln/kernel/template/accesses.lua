-- Masked, strided loads and stores, and the epilogue that comes before a store.
local dtypes = require "kiln.kernel.dtypes"
local epilogues = require "kiln.kernel.template.epilogues"
local errors = require "kiln.base.errors"
local layouts = require "kiln.kernel.template.layouts"
local plain = require "kiln.base.plain"
local texts = require "kiln.kernel.template.render"

local M = {}

--- One element, or in Triton a block of them.
---@class kiln.Access
---@field pointer string
---@field type string
---@field offset string in elements, with 64 bits
---@field mask? string

--- A number if it is known, and else code.
---@param state kiln.Rendering
---@param layout kiln.TemplateLayout
---@param dimension integer
---@return integer|string
function M.stride(state, layout, dimension)
  local known, names = 1, {}
  for _, factor in ipairs(layouts.stride_factors(layout, dimension)) do
    local size = state.signature:resolve(factor)
    if type(size) == "number" then
      known = known * size
    else
      names[#names + 1] = size
    end
  end
  if not names[1] then return known end
  if known ~= 1 then names[#names + 1] = texts.show(state.dialect, known) end
  return names[2] and "(" .. table.concat(names, " * ") .. ")" or names[1]
end

--- The code of each index, as a 64-bit integer.
---@param state kiln.Rendering
---@param layout kiln.TemplateLayout
---@param given any
---@return string[]
local function read_indices(state, layout, given)
  local indices = {}
  for i, index in ipairs(type(given) == "table" and given or { given }) do
    if type(index) == "number" and index % 1 > 0 then
      errors.raise("usage", "an index of '%s' cannot be %s", layout.name, index)
    end
    indices[i] = state.dialect.cast(texts.show(state.dialect, index), "i64")
  end
  if #indices ~= #layout.shape then
    local format = "'%s' has %d dimensions, and was given %d indices"
    errors.raise("usage", format, layout.name, #layout.shape, #indices)
  end
  return indices
end

---@param state kiln.Rendering
---@param layout kiln.TemplateLayout
---@param indices table<integer, string> none for a dimension that is broadcast
---@param is_masked boolean
---@return kiln.Access
local function locate(state, layout, indices, is_masked)
  local dialect, signature = state.dialect, state.signature
  local terms, bounds = { layout.offset and "offset_of_" .. layout.name }, {}
  for i, size in ipairs(layout.shape) do
    local index, stride = indices[i], M.stride(state, layout, i)
    if index then
      terms[#terms + 1] = stride == 1 and index or index .. " * " .. texts.show(dialect, stride)
      bounds[#bounds + 1] = ("(%s >= 0)"):format(index)
      bounds[#bounds + 1] = ("(%s < %s)"):format(
        index,
        texts.show(dialect, signature:resolve(size))
      )
    end
  end
  return {
    pointer = signature:variable(layout.name),
    type = layout.type,
    offset = terms[1] and table.concat(terms, " + ") or "0",
    mask = is_masked and bounds[1] and table.concat(bounds, " " .. dialect.logic["and"] .. " ")
      or nil,
  }
end

---@param state kiln.Rendering
---@param layout kiln.TemplateLayout
---@param indices any
---@param options { masked?: boolean, other?: any, type?: string }
---@return string
function M.load(state, layout, indices, options)
  local kind = dtypes.get(options.type or layouts.working_type(layout.type)).name
  local access =
    locate(state, layout, read_indices(state, layout, indices), options.masked ~= false)
  local code = state.dialect.load(access, kind, texts.show(state.dialect, options.other or 0))
  state.types[code] = kind
  return code
end

--- An argument's element at the output's index. As in NumPy, their last dimensions line up.
---@param state kiln.Rendering
---@param layout kiln.TemplateLayout
---@param output kiln.TemplateLayout
---@param indices string[]
---@param is_masked boolean
---@return kiln.Term
local function broadcast(state, layout, output, indices, is_masked)
  local own, missing = {}, #output.shape - #layout.shape
  if missing < 0 then
    errors.raise(
      "usage",
      "the epilogue's '%s' has more dimensions than '%s'",
      layout.name,
      output.name
    )
  end
  for i, size in ipairs(layout.shape) do
    if state.signature:resolve(size) ~= 1 then
      own[i] = indices[missing + i]
      state.signature:require_size(layout, i, output.shape[missing + i])
    end
  end
  local kind = layouts.working_type(layout.type)
  local code = state.dialect.load(locate(state, layout, own, is_masked), kind, "0")
  return { type = kind, code = code }
end

--- What one of an epilogue's names means, unless it is memory.
---@param state kiln.Rendering
---@param name string
---@return kiln.Term?
local function scalar_of(state, name)
  local signature = state.signature
  local constant = signature.constants[name]
  if type(constant) == "boolean" then return { type = "i64", number = constant and 1 or 0 } end
  if constant ~= nil then
    if type(constant) ~= "number" or constant - constant ~= 0 then
      errors.raise("usage", "the epilogue's '%s' is not a finite number", name)
    end
    local is_whole = constant % 1 == 0 and math.abs(constant) <= 2 ^ 53
    if plain.is_negative_zero(constant) then is_whole = false end
    return { type = is_whole and "i64" or "fp32", number = constant }
  elseif signature.sizes[name] then
    return { type = "i64", code = signature:variable(name) }
  elseif signature.offered[name] == nil then
    local names = { "value", unpack(plain.sorted_keys(signature.offered)) }
    errors.raise(
      "usage",
      "the epilogue's '%s' is not defined; %s",
      name,
      errors.suggest(name, names)
    )
  end
  local layout = signature:use(name)
  return not layout.shape and { type = layout.type, code = signature:variable(name) } or nil
end

--- The type for a stored value that turns out to be neither an integer nor a double.
---@param state kiln.Rendering
---@param output kiln.TemplateLayout
---@return string
local function narrow_float_type(state, output)
  local widest, has_integers = nil, false
  for _, layout in ipairs(state.signature.arguments) do
    if state.signature.declared[layout.name] and dtypes.get(layout.type).class == "float" then
      widest = widest == "fp64" and widest or layouts.working_type(layout.type)
    elseif state.signature.declared[layout.name] and layout ~= output then
      has_integers = true
    end
  end
  local is_float = dtypes.get(output.type).class == "float" or not has_integers
  if widest and is_float and state.dialect.by_type then return widest end
  return errors.raise(
    "usage",
    'the epilogue needs the type of what is stored, as in { type = "i32" }'
  )
end

---@param state kiln.Rendering
---@param layout kiln.TemplateLayout
---@param given any the indices
---@param value kiln.Term
---@param options { masked?: boolean, epilogue?: boolean }
---@return string
local function store(state, layout, given, value, options)
  local dialect, is_masked = state.dialect, options.masked ~= false
  local epilogue, statements = options.epilogue ~= false and state.epilogue, {}
  local function let(kind, code)
    state.variables = state.variables + 1
    statements[#statements + 1] = dialect.let("kiln_" .. state.variables, kind, code)
    return "kiln_" .. state.variables
  end
  local indices, operands = read_indices(state, layout, given), {}
  for i, index in ipairs(indices) do
    indices[i] = let("i64", index)
  end
  for _, name in ipairs(epilogue and epilogue.names or {}) do
    if name == "value" then
      operands[name] = { type = dtypes.get(value.type).name, code = value.code }
    else
      operands[name] = scalar_of(state, name)
        or broadcast(state, state.signature:use(name), layout, indices, is_masked)
    end
  end
  local code = value.code --[[@as string]]
  if epilogue then
    code = epilogues.write(epilogue, operands, layout.type, { dialect = dialect, let = let })
    state.is_fused = true
  end
  state.signature.written[layout.name] = true
  table.insert(statements, dialect.store(locate(state, layout, indices, is_masked), code))
  return dialect.block(statements)
end

--- Only the compiler knows the type of code that no helper made. So a store is then written for
--- each type that it may have, and the compiler chooses.
---@param state kiln.Rendering
---@param layout kiln.TemplateLayout
---@param given any the indices
---@param code string
---@param options { masked?: boolean, epilogue?: boolean, type?: string }
---@return string
function M.store(state, layout, given, code, options)
  local epilogue = options.epilogue ~= false and state.epilogue
  local known = options.type or state.types[code]
  if known or not (epilogue and plain.contains(epilogue.names, "value")) then
    return store(state, layout, given, { type = known, code = code }, options)
  end
  local float = narrow_float_type(state, layout)
  state.variables = state.variables + 1
  local name = "kiln_" .. state.variables
  local function store_as(kind)
    return store(state, layout, given, { type = kind, code = name }, options)
  end
  return state.dialect.by_type(name, code, store_as "i64", store_as "fp64", store_as(float))
end

return M
