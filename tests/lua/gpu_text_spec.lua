-- A user's text must reach the GPU compilers unchanged, although two of them pass it to a shell.
local disk = require "support.disk"
local gpu = require "support.gpu"
local needing = require("support.toolchains").needing(it, pending)
local process = require "support.process"

local box = require "support.sandbox"(before_each, after_each)

for compiler, backend in pairs { nvrtc = "cuda", nvcc = "cuda", hiprtc = "rocm", hipcc = "rocm" } do
  describe(compiler, function()
    local it, build = needing(backend), gpu.builder(backend, compiler)

    it("rejects a signature that is not the kernel's", function()
      local failure = box.failure(build, { functions = { scale = "void (float *, int)" } })
      assert.matches("the parameters of scale are not those declared", failure.log)
    end)

    it("reports an error at the user's file and line", function()
      local file = box:write("my $(kernel).cu", "\n\n__device__ int n = oops;\n")
      local failure = box.failure(build, { file = file, defines = { A = 1 } })
      assert.equal("compile", failure.kind)
      assert.matches("/my %$%(kernel%)%.cu[(:]3[):]", failure.log)
    end)

    it("takes any macro as text", function()
      local text = "$(echo a) `echo b`; 'c', d"
      local source =
        "__device__ char text[] = TEXT; __global__ void get(char *x) { *x = text[*x]; }"
      local defines = { A = "\\", TEXT = '"' .. text .. '"' }
      assert.is_true(gpu.holds(build { source = source, defines = defines }, text))
    end)

    if compiler == "hiprtc" then return end

    it("finds a file's own kernel.cu, in a folder with spaces", function()
      box:write("a b; (c)/kernel.cu", '#include "kernel.hip"\n')
      box:write("a b; (c)/kernel.hip", gpu.KERNEL)
      local file = box:write("a b; (c)/main.cu", '#include "kernel.cu"\n')
      assert.is_true(gpu.holds(build { file = file, functions = gpu.FUNCTIONS }, "_Z5scalePff"))
    end)
  end)
end

for compiler, backend in pairs { nvcc = "cuda", hipcc = "rocm" } do
  describe(compiler, function()
    local it, build = needing(backend), gpu.builder(backend, compiler)

    it("never runs what looks like a macro but is another option's value", function()
      pcall(build, { output = "shared", flags = { "-l", "-Dx;touch " .. box:path "ran" .. ";" } })
      assert.is_false(disk.exists(box:path "ran"))
    end)

    it("makes a library that is called, from folders with spaces", function()
      local part = box:write("my libs; (1)/part.c", "int part(void) { return 40; }")
      process.run { "gcc", "-shared", "-fPIC", part, "-o", "my libs; (1)/libpart.so" }
      box:write("my headers/two.h", "#define TWO 2\n")
      local artifact = build {
        source = gpu.KERNEL
          .. '#include <two.h>\nextern "C" { int part(); int sum() { return part() + TWO; } }',
        flags = { "-I", "my headers" },
        lib_dirs = { "my libs; (1)" },
        libs = { "part" },
        output = "shared",
        functions = { sum = "int (void)" },
      }
      assert.equal(42, artifact:load().sum())
      assert.matches("_fatbin", gpu.readelf(artifact, "-S"))
    end)

    it("rejects what its shell would run", function()
      local command = "touch " .. box:path "ran"
      local requests = {
        { libs = { "$(" .. command .. ")/x.a" } },
        { objects = { "`" .. command .. "`.a" } },
        { include_dirs = { "x\n" .. command } },
        { flags = { "--offload-arch=gfx90a;" .. command } },
        { flags = { "-o", '";' .. command .. ';"' } },
        { flags = { "-Xcompiler", "-DA;" .. command .. ";.a" } },
        compiler == "nvcc" and { libs = { "m;true" } } or nil,
      }
      for _, request in ipairs(requests) do
        request.output = "shared"
        assert.matches(compiler .. " would misread", box.failure(build, request).message)
      end
    end)
  end)
end

needing "rocm"("hipcc takes the shell's characters in folders and flags as text", function()
  local folder = "$(touch " .. box:path "ran" .. ") `x` 'y' \"z\""
  box:write(folder .. "/k.h", gpu.KERNEL)
  local request =
    { source = "#include <k.h>", include_dirs = { folder }, flags = { "-DA=" .. folder } }
  assert.is_true(gpu.holds(gpu.builder "rocm"(request), "_Z5scalePff"))
  assert.is_false(disk.exists(box:path "ran"))
end)
