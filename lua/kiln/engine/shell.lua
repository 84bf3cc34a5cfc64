-- Writes steps as shell commands, for people to read and to paste. kiln itself never runs a step
-- through a shell.
local M = {}

--- Quotes a word if a shell would not read it as it is.
---@param word string
---@return string
function M.quote(word)
  if word:find "^[%w_@%%+:,./-][%w_@%%+=:,./-]*$" then return word end
  return "'" .. word:gsub("'", [['\'']]) .. "'"
end

--- Writes an argument vector as a shell would read it.
---@param words string[]
---@return string
function M.joined(words)
  local quoted = {}
  for i, word in ipairs(words) do
    quoted[i] = M.quote(word)
  end
  return table.concat(quoted, " ")
end

--- Reads what a command shows of an encoded step. core/runner/messages.h has the grammar.
---@param list table
---@return kiln.CheckedStep
function M.read_step(list)
  local argv, stdout, depfiles, stdin, status, cwd, warm, stderr = unpack(list)
  local step = { argv = argv, depfiles = depfiles, is_warm = warm ~= "", is_fallback = false }
  local names = { stdin = stdin, stdout = stdout, stderr = stderr, status = status, cwd = cwd }
  for field, name in pairs(names) do
    if name ~= "" then step[field] = name end
  end
  return step
end

--- Writes a step as a command that is to be run in the scratch folder.
---@param step kiln.CheckedStep
---@param worker? string[] the command of the worker that runs warm steps, if it is known
---@param prefix? string goes before the program, to set its variables
---@return string
function M.command(step, worker, prefix)
  local text = M.joined(step.argv)
  -- A worker runs one job and exits when it is given --once before the job's arguments.
  if step.is_warm then text = M.joined(worker or { "WORKER" }) .. " --once " .. text end
  text = (prefix or "") .. text
  if step.cwd then text = ("(cd %s && %s)"):format(M.quote(step.cwd), text) end
  if step.stdin then text = text .. " < " .. M.quote(step.stdin) end
  if step.stdout then text = text .. " > " .. M.quote(step.stdout) end
  if step.stderr and step.stderr == step.stdout then
    text = text .. " 2>&1"
  elseif step.stderr then
    text = text .. " 2> " .. M.quote(step.stderr)
  end
  if step.status then text = ("{ %s; echo $? > %s; }"):format(text, M.quote(step.status)) end
  return text
end

--- Writes a command for each step.
---@param steps kiln.CheckedStep[]
---@param worker? string[] as for `command`
---@return string[]
function M.commands(steps, worker)
  local commands = {}
  for i, step in ipairs(steps) do
    commands[i] = M.command(step, worker)
  end
  return commands
end

--- Writes a variable so that the shell supplies its value.
---@param name string
---@return string
local function passed_on(name)
  if name:find "^[%a_][%w_]*$" then return ('%s="$%s"'):format(name, name) end
  return ('%s"$(printenv -- %s)"'):format(M.quote(name .. "="), M.quote(name))
end

--- Writes the steps' variables as arguments of `env`. Reports are pasted into public places, so the
--- value of a secret or of an inherited variable, which may hold a token, is left to the shell.
---@param variables kiln.Environment
---@return string[]
function M.variables(variables)
  local words = {}
  for i, variable in ipairs { "PATH=" .. variables.path, unpack(variables.keyed) } do
    local name = variable:match "^[^=]*"
    words[i] = variables.inherited[name] and passed_on(name) or M.quote(variable)
  end
  for _, secret in ipairs(variables.secrets) do
    table.insert(words, passed_on(secret:match "^[^=]*"))
  end
  return words
end

return M
