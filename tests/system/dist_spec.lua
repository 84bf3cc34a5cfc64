-- The wheel and the tarball of `./dev dist`. A user with no rights installs both in a Debian 13
-- that has only Python and a compiler, and runs the archive of `./dev gpu-check` there.
local disk = require "support.disk"
local hosts = require "support.hosts"
local kiln = require "kiln"
local process = require "support.process"
local servers = require "support.servers"
local toolchains = require "support.toolchains"

local needs_dist = toolchains.needing(describe, pending) "dist"
local needing = toolchains.needing(it, pending)
local box = require "support.sandbox"(before_each, after_each)

local TOOLS = os.getenv "KILN_TEST_TOOLS" or ""

-- These hosts make the same request, and print its outcome and what its function returns.
local PROGRAMS = {
  ["add.py"] = [[
import kiln
artifact = kiln.build("c", source="int add(int a, int b) { return a + b; }",
                      functions={"add": "int (int, int)"})
print(artifact.outcome, artifact.load().add(1, 2))]],
  ["add.lua"] = [[
local artifact = require("kiln").build("c", { source = "int add(int a, int b) { return a + b; }",
  functions = { add = "int (int, int)" } })
print(artifact.outcome .. " " .. artifact:load().add(1, 2))]],
  ["add.c"] = [[
#include <kiln.h>
#include <stdio.h>
int main(void) {
  kiln_engine *engine = kiln_open(NULL, NULL);
  kiln_request *request = kiln_request_new("c");
  kiln_request_set(request, "source", "int add(int a, int b) { return a + b; }");
  int (*add)(int, int) = kiln_symbol(kiln_load(engine, request), "add", NULL);
  printf("%d\n", add(1, 2));
  kiln_close(engine);
}]],
  ["throw.lua"] = [[
local library = require("kiln").load("cpp", { source = 'extern "C" void f() { throw "oops"; }',
  functions = { f = "void (void)" } })
print(tostring(select(2, pcall(library.f))):match "oops")]],
  ["memo.lua"] = [[
local step = 16
local function tile() return { step * 0.1, ("x"):rep(2) } end
print(select(2, require("kiln").memo("tile", {}, tile)).outcome)]],
}

-- This runs the script $3 as the root's user, in the folder $2. The folder $1 is its /mnt, and any
-- further words are options of in_root.
local IN_ROOT = [[cd "$0"; source core/dist/packages.sh; source core/dist/roots.sh
  in_root dist --user --bind "$1" /mnt "${@:4}" \
    sh -ec 'mkdir -p "$0"; cd "$0"; eval "$1"' "$2" "$3"]]

needs_dist("./dev dist", function()
  local folder, home, tree
  local count = 0

  local function in_root(script, ...)
    local start =
      'PATH=$PWD/venv/bin:$PATH; export KILN_CACHE_DIR="$PWD/cache%d" no_proxy=127.0.0.1; '
    return process.run {
      "bash",
      "-euc",
      IN_ROOT,
      disk.root,
      folder,
      home,
      start:format(count) .. script,
      ...,
    }
  end

  local function lines(...)
    return table.concat({ ... }, "\n")
  end

  setup(function()
    folder = disk.temporary_folder()
    home = folder:match "[^/]*$"
    process.run({ disk.root .. "/dev", "dist", folder }, { seconds = 800 })
    for name, text in pairs(PROGRAMS) do
      disk.write(folder .. "/" .. name, text)
    end
    process.run { "cp", kiln.which "luajit", folder }
    process.run(
      { "sh", "-c", "mkdir tree; tar -xf *.gz -C tree --strip-components=1; chmod -R a+rX ." },
      { cwd = folder }
    )
    tree = folder .. "/tree"
    in_root [[python3 -m venv venv; pip install -q --no-index --find-links /mnt kiln-jit
      tar -xf /mnt/*.tar.gz; mv kiln-* tree]]
  end)

  before_each(function()
    count = count + 1 -- Each test has a cache of its own.
  end)

  teardown(function()
    in_root 'chmod -R u+w .; rm -rf "$PWD"'
    disk.remove(folder)
  end)

  it("makes a small manylinux wheel", function()
    local name = ("kiln_jit-%s-cp311-abi3-manylinux_2_28_%s.whl"):format(
      kiln.version,
      process.run { "uname", "-m" }
    )
    assert.is_true(#disk.read(folder .. "/" .. name) < 10 * 2 ^ 20)
  end)

  it(
    "carries the licence of each library and Lua module that an ordinary build takes from the system",
    function()
      local script = [[
      find "$0/bin" "$0/lib" "$0/libexec" -type f | xargs readelf -d 2>/dev/null |
        sed -n "s,.*NEEDED.*\[\(.*\)\],*-gnu/\1,p" >taken
      ls "$1/lib/kiln/carried" | sed 's/-[0-9a-f]\{8\}\.so.*//; s,.*,*-gnu/&.so,' >>taken
      cd "$1/share/lua/5.1"; ls | sed '/^kiln/d; s,^,/usr/share/lua/5.1/,' >>"$OLDPWD/taken"
      grep -v 'libstdc++' "$OLDPWD/taken" | sort -u | xargs dpkg-query -S | cut -d: -f1 |
        grep -v -- -cross | xargs dpkg-query -W -f '${source:Package}\n' | sort -u]]
      local packages = process.run { "bash", "-c", script, disk.tree, tree }
      assert.matches("curl.*dkjson.*openssl", packages)
      local licences = tree .. "/share/licenses/kiln"
      for package in packages:gmatch "%S+" do
        local text = process.run { "sh", "-c", 'cat "$0"_*', licences .. "/carried/" .. package }
        assert.matches("[Cc]opyright", text)
        for name in text:gmatch "/usr/share(/common%-licenses/[%w.-]*%w)" do
          assert.is_true(disk.exists(licences .. name), name)
        end
      end
    end
  )

  it("serves Python, the command, a host's LuaJIT and C from one cache", function()
    local printed = in_root [[
      python /mnt/add.py; kiln run /mnt/add.lua; tree/bin/kiln run /mnt/add.lua
      LUA_PATH="$PWD/tree/share/lua/5.1/?.lua" /mnt/luajit /mnt/add.lua
      cc /mnt/add.c -o host -Itree/include -Ltree/lib -Wl,-rpath,"$PWD/tree/lib" -lkiln
      KILN_COMPILE=never ./host
      kiln run /mnt/throw.lua]]
    assert.equal(lines("compiled 3", "cached 3", "cached 3", "cached 3", "3", "oops"), printed)
  end)

  it("has a native kiln-cc, which finds its own tree among those of other Pythons", function()
    local printed = in_root [[
      for other in venv/kiln venv/lib/python3.11/site-packages/kiln; do
        mkdir -p $other/tree/bin; echo older >$other/tree/bin/kiln-cc
      done
      head -c4 venv/bin/kiln-cc | tail -c3; echo
      echo 'int main(void) { return 0; }' >main.c
      for launcher in kiln-cc kiln-cc tree/bin/kiln-cc; do $launcher cc -c main.c; rm main.o; done
      kiln cache stats --json]]
    local stats = require("dkjson").decode(printed:match "^ELF\n(.*)")
    assert.same({ 1, 2 }, { stats.misses, stats.hits })
  end)

  it("records and serves a bundle", function()
    local printed = in_root [[
      kiln bundle record app.tar -- python /mnt/add.py >/dev/null
      export KILN_BUNDLE=app.tar KILN_COMPILE=never KILN_CACHE_DIR="$PWD/empty"
      python /mnt/add.py; tree/bin/kiln run /mnt/add.lua]]
    assert.equal(lines("bundled 3", "bundled 3"), printed)
  end)

  --- The server is refused until SSL_CERT_FILE names its authority. The first host has Python's own
  --- OpenSSL too. Further variables may follow the URL.
  local function check_sharing(url, authority)
    process.run { "install", "-m", "644", authority, folder .. "/authority.pem" }
    local script = [[export KILN_REMOTE=%s
      KILN_CACHE_DIR=$KILN_CACHE_DIR-wary kiln run /mnt/add.lua 2>&1 | grep -c certificate
      export SSL_CERT_FILE=/mnt/authority.pem
      python -c 'import ssl; exec(open("/mnt/add.py").read()); ssl.create_default_context()'
      KILN_CACHE_DIR=$KILN_CACHE_DIR-other tree/bin/kiln run /mnt/add.lua]]
    assert.equal(lines("1", "compiled 3", "remote 3"), in_root(script:format(url)))
  end

  needing "nginx"("shares through HTTPS", function()
    local server, files = servers.https(box, { http2 = true })
    check_sharing(server.url, files.authority)
    assert.matches("HTTP/2.0", disk.read(server.folder .. "/access.log"), 1, true)
  end)

  needing "redis"("shares through Redis with TLS", function()
    local files = servers.trusted_certificate(box)
    check_sharing(servers.rediss(box, files).url, files.authority)
  end)

  needing "s3"("shares through S3", function()
    local files = servers.trusted_certificate(box)
    local url = servers.s3(box, nil, files).url
    for _, name in ipairs { "AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY" } do
      url = ("%s %s=%s"):format(url, name, os.getenv(name))
    end
    check_sharing(url, files.authority)
  end)

  it("has the keys and formats of an ordinary build", function()
    local function run(prefix, name)
      return process.run { prefix .. "/bin/kiln", "run", folder .. "/" .. name }
    end
    assert.same({ "compiled 3", "cached 3" }, { run(disk.tree, "add.lua"), run(tree, "add.lua") })
    assert.same({ "miss", "hit" }, { run(tree, "memo.lua"), run(disk.tree, "memo.lua") })
  end)

  it("is found by pkg-config and CMake", function()
    box:setenv("PKG_CONFIG_PATH", tree .. "/lib/pkgconfig")
    box:write("add.c", PROGRAMS["add.c"])
    box:write(
      "CMakeLists.txt",
      [[cmake_minimum_required(VERSION 3.19)
      project(host C)
      find_package(kiln 0.1 REQUIRED)
      add_executable(host add.c)
      target_link_libraries(host PRIVATE kiln::kiln)]]
    )
    local script = [[cc add.c $(pkg-config --cflags --libs kiln); ./a.out
      cmake -B out "-DCMAKE_PREFIX_PATH=$0" >log; cmake --build out >log; out/host]]
    assert.equal("3\n3", process.run { "sh", "-ec", script, tree })
  end)

  for what, words in pairs {
    ["Lua 5.4 and a sanitizer"] = {
      '-DWITH_LUA="Lua 5.4"',
      "-I/usr/include/lua5.4",
      "-llua5.4",
      "-fsanitize=address",
    },
    ["LuaJIT"] = { '-DWITH_LUA="LuaJIT"', "-I/usr/include/luajit-2.1", "-lluajit-5.1" },
    ["libuv"] = { "-luv" },
  } do
    it("does not disturb a host that has " .. what, function()
      process.run {
        hosts.build(box:path "host", tree, "host.c", "rival.c", unpack(words)),
        "lives_beside_it",
      }
    end)
  end

  describe("and ./dev gpu-check", function()
    setup(function()
      process.run({ disk.root .. "/dev", "gpu-check", folder }, { seconds = 400 })
      process.run { "chmod", "a+r", folder .. "/kiln-gpu-check.tar.gz" }
      in_root "tar -xf /mnt/kiln-gpu-check.tar.gz"
    end)

    --- Runs the archive with no network, and gives its exit status and its report.
    local function check(words, ...)
      local script =
        "status=0; kiln-gpu-check/run %s >log || status=$?; echo $status; cat *check.txt"
      return in_root(script:format(words), "--offline", ...):match "^(%d+)\n(.*)"
    end

    it("makes a small archive, with the licences of what it carries", function()
      assert.is_true(#disk.read(folder .. "/kiln-gpu-check.tar.gz") < 50e6)
      in_root [[cd kiln-gpu-check/carried; ls licenses/lua-busted python/pytest-*/licenses/LICENSE
        PYTHONPATH=python python3 -m pytest --version]]
    end)

    needing "cuda"("runs tests and a benchmark on the mock driver", function()
      local toolkit = process.run({ "realpath", toolchains.nvcc }):match "^(.*)/bin/nvcc"
      local words = "--mock device_launch jit_gpu bench/launch"
      local status, report = check(words, "--bind", toolkit, "/usr/local/cuda")
      assert.equal("0", status, report)
      assert.matches("^THIS RUN USED THE MOCK DRIVER", report)
      assert.matches("Debian.*user 1000.*release %d.*kiln doctor", report)
      assert.matches("kiln, a launch +[%d.]+ .s", report)
      assert.matches("ok %d+ %- on cuda .gpu grids have", report)
      assert.matches("device_launch_spec: skipped: the mock driver runs no kernel", report)
    end)

    it("fails a test that finds no GPU", function()
      local status, report = check "device_launch"
      assert.equal("1", status, report)
      assert.matches("What failed%s+lua/device_launch_spec: skipped: optional: needs a GPU", report)
    end)

    it("goes on after a failure, a crash and a hang", function()
      local TAG = "#" .. "gpu" -- With the tag in its text, this file would be taken for a GPU's test.
      for name, body in pairs {
        a_hangs = 'os.execute "sleep 1000"',
        b_crashes = 'require("ffi").cast("int *", 0)[0] = 1',
        c_fails = 'error "a planted fault"',
        d_passes = "",
      } do
        local text = ("it(%q, function() %s end) it('has no tag', error)"):format(name .. TAG, body)
        disk.write(("%s/planted_%s_spec.lua"):format(folder, name), text)
      end
      process.run { "chmod", "-R", "a+rX", folder }
      in_root "cp /mnt/planted_* kiln-gpu-check/tests/lua"
      local status, report = check "--seconds 20 planted"
      assert.equal("1", status, report)
      assert.matches("\n1 passed, 3 failed, 0 skipped", report)
      assert.matches("a_hangs_spec: was stopped after", report)
      assert.matches("b_crashes_spec: ended with status 139", report)
      assert.matches("Failure message: [^\n]*a planted fault", report)
    end)
  end)

  it("runs on glibc 2.28, where its runner inherits no descriptor either", function()
    local script = [[cp -R "$0" tree; old=$(echo "$1"/*/sysroot/lib64)
      patchelf --set-interpreter "$old"/ld-linux* --force-rpath --set-rpath "$old:$1/lib" \
        tree/bin/kiln tree/libexec/kiln/*
      for name in add throw; do tree/bin/kiln run "$0/../$name.lua"; done
      tree/bin/kiln run inherited.lua 70>secret]]
    box:write(
      "inherited.lua",
      [[
      local kiln = require "kiln"
      assert(io.open("/proc/self/maps"):read("*a"):find "libc%-2%.28")
      kiln.build("c", { source = "int n;" })
      local runner = io.open("/proc/thread-self/children"):read "*n"
      local function has(pid, fd) return io.open(("/proc/%s/fdinfo/%d"):format(pid, fd)) ~= nil end
      print(has("self", 70), has(runner, 0), has(runner, 70))]]
    )
    local printed = process.run { "bash", "-ec", script, tree, TOOLS .. "/old-glibc" }
    assert.equal(lines("compiled 3", "oops", "true\ttrue\tfalse"), printed)
  end)
end)
