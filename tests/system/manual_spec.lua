-- Keeps the manual true. The fenced blocks under one heading run in order, in one folder, and must
-- succeed. A block that names itself as a file is written there, for a later block to use. A
-- comment `prints WORDS` is checked, and so is a block tagged `output`, which shows lines that the
-- block before it prints. Links must lead somewhere, and public names must be in the reference.
local checkout = require "support.checkout"
local disk = require "support.disk"
local manual = require "support.manual"
local process = require "support.process"
local servers = require "support.servers"
local stand_in = require "support.stand_in"
local toolchains = require "support.toolchains"

local box = require "support.sandbox"(before_each, after_each)
local needing = toolchains.needing(it, pending)

-- What shows that a block needs a toolchain. Workers run in the first of them that is a Python.
local SIGNS = {
  { "triton", '"triton"' },
  { "triton", "import triton" },
  { "triton", "import kiln.triton" },
  { "halide", '"halide"' },
  { "cutedsl", '"cutedsl"' },
  { "nvgemm", '"nvgemm"' },
  { "pallas", '"pallas"' },
  { "torch", "import torch" },
  { "python", "import kiln" },
  { "cuda", '"cuda"' },
  { "rocm", '"rocm"' },
  { "opencl", '"opencl"' },
  { "nginx", "dav_methods" },
  { "nginx-lua", "_by_lua" },
  { "neovim", "nvim " },
  { "distcc", "DISTCC_HOSTS" },
  { "go", '"go"' },
  { "java", '"javac"' },
}
local IS_QUOTED = { text = true, output = true }
local READERS = { ["CMakeLists.txt"] = "cmake " }

local function mentions(section, words, first)
  for i = first or 1, #section.blocks do
    local block = section.blocks[i]
    if not IS_QUOTED[block.language] and block.text:find(words, 1, true) then return true end
  end
  return false
end

--- A set, with the `lacking` one and the `interpreter` if there are those.
local function needs_of(section)
  local needs = {}
  for _, sign in ipairs(SIGNS) do
    local name = sign[1]
    if mentions(section, sign[2]) then
      needs[name], needs.interpreter = true, needs.interpreter or toolchains.python(name)
      needs.lacking = needs.lacking or needing(name) ~= it and name or nil
    end
  end
  return needs
end

--- Puts servers on loopback in place of the hosts that a snippet names.
local function localised(text, state)
  text = text:gsub("KILN_REMOTE=%S+", function(given)
    if given:find "=file://$PWD/" then return given end
    local path = assert(given:match "=http://[^/]*(.*)", "only an HTTP remote can be served here")
    return ("KILN_REMOTE=http://127.0.0.1:%d%s"):format(state.nginx.port, path)
  end)
  return (
    text:gsub("DISTCC_HOSTS=[^\n]*", function()
      state.distcc = servers.distcc(box, 2)
      return "DISTCC_HOSTS=" .. state.distcc.hosts
    end)
  )
end

-- By language: each gives the command that runs a block, if it takes one.
local RUNNERS = {}

function RUNNERS.lua(text)
  return { disk.kiln, "run", box:write("snippet.lua", text) }
end

function RUNNERS.python(text, state)
  return { state.needs.interpreter, "-B", box:write("snippet.py", text) }
end

function RUNNERS.sh(text)
  local script = text:gsub("%f[^\n%z]%./dev test[^\n]*", "") -- That is what runs this.
  return { "bash", "-euo", "pipefail", "-c", script }
end

function RUNNERS.nginx(text, state)
  if text:find "_by_lua" then
    state.printed = servers.lua_http(box, ("location / { %s }"):format(text)):get "/"
    return
  end
  local block = text:gsub("/srv", disk.make_folder(box:path "srv"))
  local undone = "dav_methods off; create_full_put_path off;"
  state.nginx = servers.http(box, ("location / { %s %s }"):format(undone, block))
end

--- As after installing, with a mock GPU driver.
local function prepare(section, needs)
  box:setenv("HOME", disk.make_folder(box:path "home"))
  box:setenv("PATH", disk.tree .. "/bin:" .. toolchains.path)
  if needs.neovim then
    box:setenv("PATH", os.getenv "PATH" .. ":" .. toolchains.neovim:match "^(.*)/")
  end
  box:setenv("PKG_CONFIG_PATH", disk.tree .. "/lib/pkgconfig")
  box:setenv("PYTHONPATH", disk.root .. "/build/python")
  box:setenv("KILN_PYTHON", needs.interpreter)
  box:setenv("TRITON_DEFAULT_FP_FUSION", "1") -- Triton 3.9 warns unless this is set.
  box:setenv "LUA_PATH"
  if needs.cuda then stand_in.install(box, "cuda") end
  for _, builder in ipairs { "./dev ", "luarocks ", " gmake" } do
    if mentions(section, builder) then
      checkout.copy(box.folder)
      break
    end
  end
  return { needs = needs }
end

local function run(block, state)
  local argv = RUNNERS[block.language](localised(block.text, state), state)
  if not argv then return end
  local ran = box:spawn(argv):wait(600)
  local report = ("%s:\n%s%s"):format(block.place, ran.stdout, ran.stderr)
  assert.equal(0, ran.status, report)
  assert.is_true(block.language == "sh" or ran.stderr == "", report)
  for words in block.text:gmatch "[-#] prints ([^\n]*)" do
    assert.is_truthy(ran.stdout:find(words, 1, true), report)
  end
  state.printed = ran.stdout .. ran.stderr
  process.eventually(function() -- kiln would succeed without the server too.
    return not state.distcc or state.distcc:printed():find "COMPILE_OK"
  end, "a compile through distcc")
end

--- Checks that each line of an `output` block was printed. "…" stands for any text.
local function check_output(block, printed)
  for line in block.text:gmatch "[^\n]+" do
    local pattern = "\n" .. line:gsub("%p", "%%%0"):gsub("…", "[^\n]*") .. "\n"
    local report = ("%s: '%s' is not in:\n%s"):format(block.place, line, printed)
    assert.is_truthy(("\n" .. printed .. "\n"):find(pattern), report)
  end
end

--- The places of the blocks that nothing would run.
local function idle_blocks(sections)
  local places = {}
  for _, section in ipairs(sections) do
    for i, block in ipairs(section.blocks) do
      local is_used = block.file and mentions(section, READERS[block.file] or block.file, i + 1)
      local is_run = not block.file and RUNNERS[block.language]
      if not (is_used or is_run or IS_QUOTED[block.language]) then
        places[#places + 1] = block.place
      end
    end
  end
  return places
end

local sections = manual.sections()

describe("each fenced block", function()
  it("is run, is a file that a later one uses, or is tagged as text", function()
    assert.same({}, idle_blocks(sections))
  end)

  it("is noticed if it is none of those", function()
    local page = "```\nx\n```\n  ~~~c\nint x;\n  ~~~\n```lua\n-- a.lua\n```\n```text\na.lua\n```\n"
    assert.same({ "p:1", "p:4", "p:7" }, idle_blocks(manual.parse("p", page)))
  end)
end)

it("has no link or path that leads nowhere", function()
  local targets, broken = {}, {}
  for _, section in ipairs(sections) do
    targets[section.link] = true
  end
  for _, section in ipairs(sections) do
    for _, link in ipairs(manual.links(section)) do
      local is_file = not link:find "#" and disk.exists(disk.root .. "/" .. link)
      if not (targets[link] or is_file) then table.insert(broken, section.link .. ": " .. link) end
    end
    for path, folder in section.prose:gmatch "`((%l+)/[%w_/.]*)`" do
      local is_ours = folder ~= "build" and disk.exists(disk.root .. "/" .. folder)
      if is_ours and not disk.exists(disk.root .. "/" .. path) then
        table.insert(broken, section.link .. ": " .. path)
      end
    end
  end
  assert.equal("", table.concat(broken, "\n"))
end)

it("has no page that the README does not link to", function()
  local is_linked = { ["README.md"] = true }
  for _, section in ipairs(manual.parse("README.md", manual.read "README.md")) do
    for _, link in ipairs(manual.links(section)) do
      is_linked[link] = true
    end
  end
  for _, page in ipairs(manual.pages()) do
    assert.is_true(is_linked[page], page)
  end
end)

it("has a Python example in the README and in each guide", function()
  for _, page in ipairs(manual.pages()) do
    if page == "README.md" or page:find "^docs/guides/" then
      assert.is_truthy(manual.read(page):find "\n```python\n[^`]*import kiln", page)
    end
  end
end)

describe("the reference", function()
  local reference = ""
  for _, page in ipairs(manual.pages()) do
    if page:find "^docs/reference/" then reference = reference .. manual.read(page) end
  end

  it("has every name in the Lua module", function()
    for name in pairs(require "kiln") do
      assert.is_truthy(reference:find("`kiln%." .. name .. "%f[^%w_]"), name)
    end
  end)

  it("has the signature of every function in kiln.h", function()
    local header = disk.read(disk.root .. "/core/include/kiln.h")
    for declaration in header:gmatch "\nKILN_API ([^;]*);" do
      local signature = declaration:gsub("%s+", " ")
      assert.is_truthy(reference:find("`" .. signature .. "`", 1, true), signature)
    end
  end)
end)

it("quotes only real messages in its page on troubleshooting", function()
  local folders = { disk.root .. "/core", disk.root .. "/lua", disk.root .. "/plugins" }
  local tables = manual.read("docs/troubleshooting.md"):match "\n## By message\n.*"
  for message in tables:gmatch "\n| `(.-)` |" do
    for piece in (message .. "…"):gmatch " *(.-) *…" do
      local search = box:spawn({ "grep", "-rqF", piece, unpack(folders) }):wait(60)
      assert.equal(0, search.status, piece)
    end
  end
end)

for _, section in ipairs(sections) do
  local needs = needs_of(section)
  if mentions(section, "") then
    needing(needs.lacking)("runs " .. section.link, function()
      local state = prepare(section, needs)
      for _, block in ipairs(section.blocks) do
        if block.file then
          box:write(block.file, block.text)
        elseif block.language == "output" then
          check_output(block, state.printed)
        elseif RUNNERS[block.language] then
          run(block, state)
        end
      end
    end)
  end
end
