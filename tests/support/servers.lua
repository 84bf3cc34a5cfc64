-- Starts real servers on loopback, and one that misbehaves. Each lasts as long as the sandbox or
-- the benchmark that started it.
local disk = require "support.disk"
local kiln = require "kiln"
local posix = require "support.posix"
local process = require "support.process"

local socket = require "posix.sys.socket"

local M = {}

M.nginx = kiln.which((os.getenv "KILN_TEST_TOOLS" or "") .. "/nginx/usr/sbin/nginx")
  or kiln.which "nginx"

local LUA_MODULE = (os.getenv "KILN_TEST_TOOLS" or "") .. "/nginx-lua"
M.has_lua_module = M.nginx and disk.exists(LUA_MODULE .. "/usr/lib/nginx/modules")

local function loopback(port)
  return { family = socket.AF_INET, addr = "127.0.0.1", port = port }
end

function M.free_port()
  local fd = assert(socket.socket(socket.AF_INET, socket.SOCK_STREAM, 0))
  assert(socket.bind(fd, loopback(0)))
  local port = posix.port_of(fd)
  posix.unistd.close(fd)
  return port
end

local function await_port(server, port)
  process.eventually(function()
    assert(not server:has_ended(), server.stdout and server.stdout .. server.stderr)
    local fd = assert(socket.socket(socket.AF_INET, socket.SOCK_STREAM, 0))
    local ok = socket.connect(fd, loopback(port))
    posix.unistd.close(fd)
    return ok
  end, "a server to listen")
  server.port = port
  return server
end

--- Starts Redis, with any further arguments. `box` needs only `spawn` and `path`. Only Debian's
--- redis-tools is installed, so that no service starts; its redis-server is a link to one of those.
function M.redis(box, ...)
  local port, program = M.free_port(), box:path "redis-server"
  posix.unistd.link(kiln.which "redis-server" or kiln.which "redis-check-rdb", program, true)
  local argv =
    { program, "--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", box:path "", ... }
  local server = await_port(box:spawn(argv), port)
  server.url = "redis://127.0.0.1:" .. port
  return server
end

local NGINX = [[
  daemon off; master_process off; pid nginx.pid; error_log stderr; user root;
  events { worker_connections 1024; }
  http {
    access_log access.log; client_max_body_size 0; client_body_temp_path body;
    proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t;
    server { listen 127.0.0.1:%d %s; root files; dav_methods PUT; create_full_put_path on; %s }
  }]]

--- Starts nginx with WebDAV and any further directives. Its files are under `server.folder`.
function M.http(box, directives)
  local port, folder = M.free_port(), disk.make_folder(box:path "nginx")
  local is_secure = (directives or ""):find "ssl_"
  local settings = NGINX:format(port, is_secure and "ssl" or "", directives or "")
  local argv =
    { M.nginx, "-p", folder, "-e", "stderr", "-c", disk.write(folder .. "/nginx.conf", settings) }
  local server = await_port(box:spawn(argv), port)
  server.url, server.folder =
    ("http%s://127.0.0.1:%d/cache"):format(is_secure and "s" or "", port), folder
  return server
end

local NGINX_WITH_LUA = [[
  load_module MODULE/usr/lib/nginx/modules/ndk_http_module.so;
  load_module MODULE/usr/lib/nginx/modules/ngx_http_lua_module.so;
  daemon off; pid nginx.pid; error_log errors.log warn; user root;
  env PATH; env KILN_CACHE_DIR; env KILN_IDLE; env KILN_JOBS=4;
  events { worker_connections 1024; }
  http {
    access_log off; client_body_temp_path t;
    proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t;
    lua_package_path "%s/share/lua/5.1/?.lua;MODULE/usr/share/lua/5.1/?.lua;;";
    %s
    server { listen 127.0.0.1:%d; %s }
  }]]

local Request = {}
Request.__index = Request

--- Waits for the reply, and returns its body without the last newline.
function Request:body()
  local parts = {}
  repeat
    parts[#parts + 1] = assert(socket.recv(self.fd, 65536))
  until parts[#parts] == ""
  posix.unistd.close(self.fd)
  local body = table.concat(parts):match "^HTTP/1.1 200 .-\r\n\r\n(.-)\n?$"
  return body or error(table.concat(parts) .. self.server:errors(), 2)
end

--- Starts nginx with its Lua module and one worker process. `send(path)` starts a request, `get`
--- returns a reply's body, and `errors` returns the log.
function M.lua_http(box, locations, http_directives)
  local port, folder = M.free_port(), disk.make_folder(box:path "nginx-lua")
  local settings = NGINX_WITH_LUA:gsub("MODULE", (LUA_MODULE:gsub("%%", "%%%%%%%%")))
    :format(disk.tree, http_directives or "", port, locations)
  local file = disk.write(folder .. "/nginx.conf", settings)
  local libraries =
    process.run { "sh", "-c", 'printf %s: "$0"/lib/*-gnu "$0"/usr/lib/*-gnu', LUA_MODULE }
  local argv = { "setsid", M.nginx, "-p", folder, "-e", "stderr", "-c", file }
  local server = box:spawn(argv, { env = { LD_LIBRARY_PATH = libraries:sub(1, -2) } })
  function server:signal(name) -- Its worker would outlive it.
    if not self.status then process.signal(-self.pid, name) end
  end
  function server:errors()
    return disk.read(folder .. "/errors.log") or ""
  end
  function server:send(path)
    local fd = assert(socket.socket(socket.AF_INET, socket.SOCK_STREAM, 0))
    assert(socket.setsockopt(fd, socket.SOL_SOCKET, socket.SO_RCVTIMEO, 120, 0))
    assert(socket.connect(fd, loopback(port)))
    assert(socket.send(fd, ("GET %s HTTP/1.0\r\n\r\n"):format(path)))
    return setmetatable({ fd = fd, server = self }, Request)
  end
  function server:get(path)
    return self:send(path):body()
  end
  return await_port(server, port)
end

--- Starts distccd. It looks for compilers first in `server.folder`, which anyone may use because
--- distccd gives up root.
function M.distcc(box, jobs)
  local port, folder = M.free_port(), disk.make_folder(box:path "far")
  process.run { "chmod", "a+x", box.folder }
  process.run { "chmod", "a+rwx", folder }
  local words = "distccd --daemon --no-detach --log-stderr --log-level info"
    .. " --listen 127.0.0.1 --allow 127.0.0.1/32"
  local argv = { "sh", "-c", ("exec setsid %s --port %d --jobs %d 2>&1"):format(words, port, jobs) }
  local env = { DISTCCD_PATH = folder .. ":/usr/bin:/bin", TMPDIR = folder }
  local server = await_port(box:spawn(argv, { env = env }), port)
  function server:signal(name) -- Its workers would outlive it.
    if not self.status then process.signal(-self.pid, name) end
  end
  server.folder, server.hosts = folder, ("127.0.0.1:%d/%d"):format(port, jobs)
  return server
end

--- Starts tests/support/proxy.py in one of its modes.
function M.proxy(box, ...)
  local port = M.free_port()
  return await_port(
    box:spawn { "python3", "-B", disk.root .. "/tests/support/proxy.py", port, ... },
    port
  )
end

--- For each kind of remote cache, a function that sets one up and returns its URL.
M.URLS = {
  redis = function(box)
    return M.redis(box).url
  end,
  nginx = function(box)
    return M.http(box).url
  end,
  folder = function(box)
    return "file://" .. box:path "a%20share"
  end,
}

return M
