-- Starts real servers on loopback, and one that misbehaves. Each lasts as long as the sandbox or
-- the benchmark that started it.
local disk = require "support.disk"
local kiln = require "kiln"
local posix = require "support.posix"
local process = require "support.process"

local socket = require "posix.sys.socket"

local M = {}

local function flatten(lists)
  return (require("kiln.base.core").flatten(lists))
end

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

--- Makes a certificate and its key, and returns their paths. With no `issuer`, it is an authority.
--- `names` is a list of its subjectAltNames, such as "IP:127.0.0.1,DNS:localhost".
function M.certificate(box, name, issuer, names)
  local files = { certificate = box:path(name .. ".pem"), key = box:path(name .. ".key") }
  local argv = {
    { "openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes" },
    { "-subj", "/CN=" .. name, "-keyout", files.key, "-out", files.certificate },
    issuer and { "-CA", issuer.certificate, "-CAkey", issuer.key } or {},
    names and { "-addext", "subjectAltName=" .. names } or {},
  }
  process.run(flatten(argv))
  return files
end

--- Runs one command with redis-cli, and returns what that prints.
local function run_command(server, ...)
  return process.run(flatten { "redis-cli", "-h", "127.0.0.1", "-p", server.plain_port, ... })
end

--- Starts Redis. `box` needs only `spawn` and `path`. The options are further arguments, and `tls`,
--- a certificate. With that, `port` speaks TLS, and `plain_port` is left for the test's own use.
--- Only Debian's redis-tools is installed, so that no service starts; its redis-server is a link to
--- one of those programs.
local function start_redis(box, options)
  local plain_port, program = M.free_port(), box:path "redis-server"
  local port = options.tls and M.free_port() or plain_port
  posix.unistd.link(kiln.which "redis-server" or kiln.which "redis-check-rdb", program, true)
  local folder = disk.make_folder(box:path("redis-" .. port))
  local argv =
    { program, "--bind", "127.0.0.1", "--port", plain_port, "--save", "", "--dir", folder }
  if options.tls then
    table.insert(argv, { "--tls-port", port, "--tls-auth-clients", "no" })
    table.insert(argv, { "--tls-cert-file", options.tls.certificate })
    table.insert(argv, { "--tls-key-file", options.tls.key })
  end
  local server = await_port(box:spawn(flatten { argv, { unpack(options) } }), port)
  server.url = ("redis%s://127.0.0.1:%d"):format(options.tls and "s" or "", port)
  server.plain_port, server.command = plain_port, run_command
  return server
end

--- Starts Redis, with any further arguments.
function M.redis(box, ...)
  return start_redis(box, { ... })
end

--- Starts Redis with TLS and a certificate, and with any further arguments.
function M.rediss(box, certificate, ...)
  return start_redis(box, { tls = certificate, ... })
end

--- Waits until a Redis server's reply to a command matches a pattern.
function M.await_reply(server, pattern, ...)
  local command = { ... }
  process.eventually(function()
    return server:command(command):find(pattern) or process.sleep(0.1)
  end, pattern)
end

--- Starts a Redis Cluster, and returns its nodes, each with its `id`. The options are further
--- arguments, `tls`, and `spares`, how many nodes with no slots follow the three that have them.
function M.redis_cluster(box, options)
  options = options or {}
  local nodes = {}
  for i = 1, 3 + (options.spares or 0) do
    local bus_port = M.free_port()
    local node = start_redis(box, {
      tls = options.tls,
      { "--cluster-enabled", "yes", "--cluster-port", bus_port, "--cluster-node-timeout", 60000 },
      { "--repl-diskless-sync-delay", 0, unpack(options) },
      -- The nodes then announce their TLS ports, and use TLS among themselves.
      options.tls and { "--tls-cluster", "yes", "--tls-ca-cert-file", options.tls.authority } or {},
    })
    node.id, node.bus_port = node:command("cluster", "myid"), bus_port
    if i <= 3 then
      node.first_slot, node.last_slot = (i - 1) * 5462, math.min(i * 5462, 16384) - 1
      node:command("cluster", "addslotsrange", node.first_slot, node.last_slot)
    end
    node:command("cluster", "set-config-epoch", i)
    for _, other in ipairs(nodes) do
      node:command("cluster", "meet", "127.0.0.1", other.port, other.bus_port)
    end
    nodes[i] = node
  end
  for _, node in ipairs(nodes) do
    M.await_reply(node, "cluster_state:ok.*cluster_known_nodes:" .. #nodes, "cluster", "info")
  end
  return nodes
end

--- Makes a certificate for a server on loopback, and has kiln trust its authority.
function M.trusted_certificate(box, names)
  local authority = M.certificate(box, "authority")
  local files = M.certificate(box, "server", authority, names or "IP:127.0.0.1")
  files.authority = authority.certificate
  box:setenv("KILN_REMOTE_CA", authority.certificate)
  return files, authority
end

local NGINX = [[
  daemon off; master_process off; pid nginx.pid; error_log stderr; user root;
  events { worker_connections %d; }
  http {
    log_format numbers $connection; access_log connections.log numbers;
    access_log access.log; client_max_body_size 0; client_body_temp_path body;
    proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t;
    server { listen 127.0.0.1:%d %s; root files; dav_methods PUT; create_full_put_path on; %s }
  }]]

--- Starts nginx with WebDAV and any further directives. Its files are under `server.folder`.
--- The options are `connections`, the most that it takes, and `http2`.
function M.http(box, directives, options)
  options = options or {}
  local port, folder = M.free_port(), disk.make_folder(box:path "nginx")
  local is_secure = (directives or ""):find "ssl_"
  local protocols = (is_secure and "ssl" or "") .. (options.http2 and " http2" or "")
  local settings = NGINX:format(options.connections or 1024, port, protocols, directives or "")
  local argv =
    { M.nginx, "-p", folder, "-e", "stderr", "-c", disk.write(folder .. "/nginx.conf", settings) }
  local server = await_port(box:spawn(argv), port)
  server.url, server.folder =
    ("http%s://127.0.0.1:%d/cache"):format(is_secure and "s" or "", port), folder
  return server
end

--- Starts nginx with a certificate that kiln trusts. Also returns the files of that certificate.
function M.https(box, options)
  local files = M.trusted_certificate(box)
  local directives = "ssl_certificate %s; ssl_certificate_key %s;"
  return M.http(box, directives:format(files.certificate, files.key), options), files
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

M.minio = kiln.which((os.getenv "KILN_TEST_TOOLS" or "") .. "/minio/bin/minio")

--- Has kiln reach S3 at an endpoint on loopback, with made-up keys and nothing of the user's own.
function M.use_s3(box, endpoint)
  for name in pairs(posix.stdlib.getenv()) do
    if name:find "^AWS_" then box:setenv(name) end
  end
  box:setenv("AWS_CONFIG_FILE", box:path "aws/config")
  box:setenv("AWS_SHARED_CREDENTIALS_FILE", box:path "aws/credentials")
  box:setenv("AWS_ENDPOINT_URL", endpoint)
  box:setenv("AWS_ACCESS_KEY_ID", "MADEUPKEY")
  box:setenv("AWS_SECRET_ACCESS_KEY", "made/up+hunter2")
end

--- Starts MinIO with one bucket, and has kiln use it. `env` has further variables for the server,
--- and `certificate` turns TLS on.
function M.s3(box, env, certificate)
  local port = M.free_port()
  local folder = box:path("minio-" .. port)
  local endpoint = ("http%s://127.0.0.1:%d"):format(certificate and "s" or "", port)
  disk.make_folder(folder .. "/data/bucket")
  if certificate then
    disk.write(folder .. "/certs/public.crt", disk.read(certificate.certificate))
    disk.write(folder .. "/certs/private.key", disk.read(certificate.key))
  end
  M.use_s3(box, endpoint)
  local argv = {
    "env",
    "-i",
    "HOME=" .. folder,
    "MINIO_ROOT_USER=" .. os.getenv "AWS_ACCESS_KEY_ID",
    "MINIO_ROOT_PASSWORD=" .. os.getenv "AWS_SECRET_ACCESS_KEY",
    "MINIO_UPDATE=off",
    "MINIO_CALLHOME_ENABLE=off",
    "MINIO_BROWSER=off",
    "MINIO_DOMAIN=localhost",
    "MINIO_API_ODIRECT=off",
    "MINIO_CI_CD=on", -- It then reserves little memory, and accepts a folder on the root disk.
  }
  for name, value in pairs(env or {}) do
    table.insert(argv, name .. "=" .. value)
  end
  local words = { M.minio, "server", "--address", "127.0.0.1:" .. port, "-S", folder .. "/certs" }
  table.move(words, 1, #words, #argv + 1, argv)
  table.insert(argv, folder .. "/data")
  local server = await_port(box:spawn(argv), port)
  process.eventually(function() -- It listens before it is ready.
    local health = endpoint .. "/minio/health/cluster"
    local probe = process.start { "curl", "-qfsk", "--noproxy", "*", health }
    return pcall(probe.output, probe) or process.sleep(0.1)
  end, "MinIO to be ready")
  server.url, server.endpoint, server.folder =
    "s3://bucket/kiln", endpoint, folder .. "/data/bucket"
  return server
end

--- Starts tests/support/store_mocks.py in one of its modes. Its values are under `server.folder`.
function M.mock_store(box, ...)
  local port = M.free_port()
  local folder, script = box:path("mock-" .. port), disk.root .. "/tests/support/store_mocks.py"
  local server = await_port(box:spawn { "python3", "-B", script, port, folder, ... }, port)
  server.url, server.folder = "http://127.0.0.1:" .. port, folder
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
  rediss = function(box)
    return M.rediss(box, (M.trusted_certificate(box))).url
  end,
  ["redis-cluster"] = function(box)
    return M.redis_cluster(box)[1].url
  end,
  nginx = function(box)
    return M.http(box).url
  end,
  http2 = function(box)
    return M.https(box, { http2 = true }).url
  end,
  s3 = function(box)
    return M.s3(box).url
  end,
  folder = function(box)
    return "file://" .. box:path "a%20share"
  end,
}

return M
