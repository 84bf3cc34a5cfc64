-- The worker's side of the warm-worker protocol (docs/guides/workers.md), for workers written in Lua.
local ffi = require "ffi"

-- Under names of their own, as the FFI keeps only the first declaration of each.
ffi.cdef [[
long kiln_worker_read(int, void *, size_t) __asm__("read");
long kiln_worker_write(int, const void *, size_t) __asm__("write");
int kiln_worker_fork(void) __asm__("fork");
int kiln_worker_waitpid(int, int *, int) __asm__("waitpid");
int kiln_worker_setpgid(int, int) __asm__("setpgid");
int kiln_worker_close(int) __asm__("close");
int kiln_worker_open(const char *, int, ...) __asm__("open");
int kiln_worker_dup2(int, int) __asm__("dup2");
int kiln_worker_chdir(const char *) __asm__("chdir");
int kiln_worker_setenv(const char *, const char *, int) __asm__("setenv");
int kiln_worker_fflush(void *) __asm__("fflush");
void kiln_worker_exit(int) __asm__("_exit");
]]

local C = ffi.C
local CHANNEL, READ_ONLY, WRITE_ONLY = 3, 0, 1

local room, received = ffi.new "char[4096]", ""

--- The next NUL-ended field. The worker's life ends with the channel.
---@return string
local function receive()
  while not received:find("\0", 1, true) do
    local size = C.kiln_worker_read(CHANNEL, room, ffi.sizeof(room))
    if size <= 0 then os.exit(0) end
    received = received .. ffi.string(room, size)
  end
  local field = received:match "^%Z*"
  received = received:sub(#field + 2)
  return field
end

---@param value string|integer
local function reply(value)
  C.kiln_worker_write(CHANNEL, value .. "\n", #(value .. "\n"))
end

---@param job fun(...: string): integer?
---@param arguments string[]
local function run_and_exit(job, arguments)
  local ok, result = pcall(job, unpack(arguments))
  if not ok then io.stderr:write(tostring(result), "\n") end
  C.kiln_worker_fflush(nil)
  C.kiln_worker_exit(ok and (tonumber(result) or 0) or 1)
end

---@param job fun(...: string): integer?
---@param fields string[]
local function become_job(job, fields)
  local folder, home = fields[1], fields[2]
  C.kiln_worker_setpgid(0, 0)
  C.kiln_worker_close(CHANNEL)
  for stream = 0, 2 do
    local file = C.kiln_worker_open(fields[3 + stream], stream == 0 and READ_ONLY or WRITE_ONLY)
    if C.kiln_worker_dup2(file, stream) < 0 then C.kiln_worker_exit(127) end
    C.kiln_worker_close(file)
  end
  if C.kiln_worker_chdir(folder) ~= 0 then C.kiln_worker_exit(127) end
  C.kiln_worker_setenv("HOME", home, 1)
  C.kiln_worker_setenv("TMPDIR", home, 1)
  run_and_exit(job, { unpack(fields, 6) })
end

--- Call this once the compiler is loaded; it does not return. Each warm step then calls `job` with
--- its arguments, in a fork. The step fails if `job` raises an error or returns a status but 0.
---@param job fun(...: string): integer?
return function(job)
  for i, word in ipairs(_G.arg or {}) do
    if word == "--once" then run_and_exit(job, { unpack(_G.arg, i + 1) }) end
  end
  C.kiln_worker_fflush(nil)
  reply "ready"
  while true do
    local verb, fields, status = receive(), {}, ffi.new "int[1]"
    for i = 1, tonumber(receive()) do
      fields[i] = receive()
    end
    local pid = verb == "run" and C.kiln_worker_fork() or -1
    if pid == 0 then become_job(job, fields) end
    if verb == "wait" then C.kiln_worker_waitpid(tonumber(fields[1]), status, 0) end
    reply(verb == "run" and pid or status[0])
  end
end
