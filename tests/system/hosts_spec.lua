-- kiln inside real programs that have event loops of their own: Neovim, and nginx's Lua module.
-- A gated build ends only once the host has done something else, so a host that stalls fails.
local disk = require "support.disk"
local process = require "support.process"
local servers = require "support.servers"
local toolchains = require "support.toolchains"

local box = require "support.sandbox"(before_each, after_each)
local needing = toolchains.needing(it, pending)

-- What the code in a host finds ready. `gated` makes NAME.started, and then waits for NAME.
local PRELUDE = [[
  local kiln = require "kiln"
  local function number(n)
    return { source = ("int f(void) { return %%d; }"):format(n), functions = { f = "int(void)" } }
  end
  local function gated(name)
    local script = 'touch "$0.started"; until [ -e "$0" ]; do sleep 0.01; done; printf opened'
    return { steps = { { "sh", "-c", script, %q .. name, stdout = "out" } }, outputs = { "out" } }
  end
]]

local function with_prelude(code)
  return PRELUDE:format(box:path "") .. code
end

local function await_file(name)
  process.eventually(function()
    return disk.exists(box:path(name))
  end, name)
end

describe("in Neovim", function()
  local function edit(code)
    local script = box:write("script.lua", with_prelude(code))
    local argv = { toolchains.neovim, "--headless", "--clean", "-n", "-c", "luafile " .. script }
    local env = { LUA_PATH = disk.tree .. "/share/lua/5.1/?.lua;;", HOME = box.folder }
    local editor = box:spawn(argv, { env = env }):wait(120)
    assert.same({ 0, "" }, { editor.status, editor.stderr })
    return editor.stdout
  end

  needing "neovim"(
    "keys are handled during a build, and tasks and callbacks may use the API",
    function()
      local printed = edit [[
      vim.o.showmode = false
      function vim.notify() end
      vim.keymap.set("n", "Q", function() vim.fn.writefile({}, "gate") end)
      kiln.task(function()
        local future = kiln.submit("command", gated "gate")
        repeat future:try(0.01) until vim.fn.filereadable "gate.started" == 1
        vim.api.nvim_input "ityped <Esc>Q"
        return future:wait():read() .. " " .. kiln.load("c", number(7)).f()
      end):on_done(function(text, failure)
        io.stdout:write(vim.api.nvim_get_current_line(), text or tostring(failure))
        vim.cmd "quit!"
      end)]]
      assert.equal("typed opened 7", printed)
    end
  )

  needing "neovim"(
    "a plain wait works, a warning is a notification, and quitting waits for no build",
    function()
      local printed = edit [[
      function vim.notify(text) io.stdout:write(text, "; ") end
      kiln.warn "careful"
      io.stdout:write(kiln.load("c", number(1)).f())
      kiln.submit("command", gated "never")
      kiln.submit("c", { source = "int n = ;" }):on_done(function(_, failure)
        io.stdout:write("; ", failure.kind)
        vim.cmd "quit!"
      end)]]
      assert.equal("kiln: careful; 1; compile", printed)
    end
  )
end)

describe("under nginx", function()
  --- Serves each piece of code at /NAME, where `n` is the query.
  local function serve(handlers, at_start)
    local locations = {}
    for name, code in pairs(handlers) do
      local file = box:write(name .. ".lua", with_prelude("local n = ngx.var.args " .. code))
      table.insert(locations, ("location /%s { content_by_lua_file %s; }"):format(name, file))
    end
    local init = at_start
      and ("init_by_lua_file %s;"):format(box:write("init.lua", with_prelude(at_start)))
    return servers.lua_http(box, table.concat(locations), init)
  end

  --- Opening a gate changes what its build has looked at, and kiln warns of that.
  local function assert_quiet(server)
    assert.equal("", (server:errors():gsub("kiln: [^\n]*gate changed during the build\n", "")))
  end

  local LOAD = [[ngx.say(kiln.load("c", number(n)).f())]]

  needing "nginx-lua"("misses and hits work, one after another and side by side", function()
    local server = serve({ load = LOAD }, [[assert(kiln.load("c", number(0)).f() == 0)]])
    for i = 1, 12 do
      assert.equal(tostring(i % 2), server:get("/load?" .. i % 2))
    end
    local requests = {}
    for i = 1, 40 do
      requests[i] = server:send("/load?" .. i % 4)
    end
    for i, request in ipairs(requests) do
      assert.equal(tostring(i % 4), request:body())
    end
    assert_quiet(server)
  end)

  needing "nginx-lua"("a request that waits blocks no other, and may time out", function()
    local server = serve {
      wait = [[ngx.say(kiln.wait({ kiln.submit("command", gated "gate") })[1]:read())]],
      try = [[ngx.say(select(2, kiln.submit("command", gated "gate"):try(0.02)).kind)]],
      run = [[ngx.say(coroutine.wrap(kiln.run)({ "printf", "ran" }).stdout)]],
      load = LOAD,
    }
    local waiting = server:send "/wait"
    await_file "gate.started"
    assert.same(
      { "5", "timeout", "ran" },
      { server:get "/load?5", server:get "/try", server:get "/run" }
    )
    box:write("gate", "")
    assert.equal("opened", waiting:body())
    assert_quiet(server)
  end)

  needing "nginx-lua"("a task outlives its request, and a callback may use nginx's API", function()
    local server = serve {
      start = [[
        local folder = kiln.files.absolute(ngx.config.prefix() .. "..")
        kiln.task(function()
          local text = kiln.build("command", gated "gate"):read()
          coroutine.yield()
          for word in coroutine.wrap(function() coroutine.yield " inner " end) do text = text .. word end
          return text .. select(2, pcall(ngx.say, "late"))
        end):on_done(function(text, failure)
          ngx.sleep(0.001)
          package.loaded.result = text or tostring(failure)
          io.open(folder .. "/finished", "w"):close()
        end)]],
      churn = "collectgarbage() collectgarbage() ngx.say(package.loaded.result)",
    }
    server:get "/start"
    assert.equal("nil", server:get "/churn")
    box:write("gate", "")
    await_file "finished"
    assert.matches("^opened inner .*no request", server:get "/churn")
    assert_quiet(server)
  end)

  needing "nginx-lua"(
    "a request that ends in a patch or a wait leaves nothing to the next",
    function()
      local server = serve {
        exit = [[
        kiln.config.patch({ salt = "left" }, function()
          ngx.thread.spawn(kiln.build, "command", gated "gate")
          ngx.say(kiln.config.salt)
          ngx.exit(200)
        end)]],
        salt = [[collectgarbage() ngx.say(kiln.config.salt, kiln.build("command", gated "gate"):read())]],
      }
      assert.equal("left", server:get "/exit")
      box:write("gate", "")
      for _ = 1, 4 do
        assert.equal("opened", server:get "/salt")
      end
      assert_quiet(server)
    end
  )

  needing "nginx-lua"("a memo sees what another request changed while it waited", function()
    local server = serve {
      memo = [[
        package.loaded.state = package.loaded.state or { value = "old" }
        local state, request = package.loaded.state, gated "gate"
        state.value = n
        ngx.say((kiln.memo("key", function()
          local value = state.value
          kiln.build("command", request)
          return value
        end)))]],
      set = "package.loaded.state.value = n",
    }
    local first = server:send "/memo?old"
    await_file "gate.started"
    server:get "/set?new"
    box:write("gate", "")
    assert.equal("old", first:body())
    assert.equal("new", server:get "/memo?new")
  end)
end)
