/* These hosts use the backends and services other than the C backend. A scenario's first word names
 * the toolchain that it needs. */
#include "host.h"

#include <dlpack/dlpack.h>
#include <elf.h>

#define LIST(array)                                                                                \
  ((kiln_value){.type = KILN_LIST, .size = sizeof(array) / sizeof *(array), .items = (array)})

static kiln_request *request_for(const char *backend, const char *source) {
  kiln_request *request = kiln_request_new(backend);
  kiln_request_set(request, "source", source);
  return request;
}

static bool is_cubin(kiln_job *job, const char *output) {
  size_t size;
  const Elf64_Ehdr *header = kiln_bytes(job, output, &size, &error);
  return header && size > sizeof *header && header->e_machine == EM_CUDA;
}

static bool succeeds(kiln_job *job) {
  return kiln_wait(job, KILN_FOREVER, &error) == KILN_OK;
}

SCENARIO(cuda_as_far_as_a_cubin) {
  kiln_engine *engine = open_engine();
  kiln_request *request = request_for("cuda", "__global__ void fill(int *x) { *x = 1; }");
  kiln_request_set(request, "arch", "sm_90");
  CHECK(is_cubin(kiln_submit(engine, request), NULL));
  kiln_close(engine);
}

static kiln_request *triton_fill(void) {
  kiln_request *request = request_for("triton", "@triton.jit\n"
                                                "def fill(x, N: tl.constexpr):\n"
                                                "    tl.store(x + tl.arange(0, N), 7)\n");
  kiln_request_set(request, "kernel", "fill");
  kiln_request_add(request, "signature", "x=*i32");
  kiln_request_add(request, "constants", "N=2");
  return request;
}

SCENARIO(triton_compiled_and_interpreted) {
  kiln_engine *engine = open_engine();
  kiln_request *request = triton_fill();
  kiln_request_set(request, "arch", "sm_90");
  kiln_request_set(request, "num_warps", "1");
  CHECK(is_cubin(kiln_submit(engine, request), NULL));

  int numbers[3] = {0};
  DLTensor tensor = {numbers, {kDLCPU, 0}, 1, {kDLInt, 32, 1}, (int64_t[]){3}, NULL, 0};
  kiln_value grid[] = {TEXT("grid"), INTEGER(1)};
  kiln_value arguments[] = {{.type = KILN_TABLE, .size = 1, .items = grid},
                            {.type = KILN_TENSOR, .pointer = &tensor}};
  request = triton_fill();
  kiln_request_set(request, "interpret", "true");
  CHECK(succeeds(kiln_call(kiln_load(engine, request), ":launch", arguments, 2)));
  CHECK(numbers[1] == 7 && numbers[2] == 0);
  kiln_close(engine);
}

SCENARIO(halide_and_calls_the_pipeline) {
  kiln_engine *engine = open_engine();
  kiln_request *request = request_for("halide", "import halide as hl\n"
                                                "def ramp(by):\n"
                                                "    output, x = hl.Func('output'), hl.Var('x')\n"
                                                "    output[x] = x * by\n"
                                                "    return [], output\n");
  kiln_request_add(request, "params", "by=5");
  int numbers[3] = {0};
  DLTensor tensor = {numbers, {kDLCPU, 0}, 1, {kDLInt, 32, 1}, (int64_t[]){3}, NULL, 0};
  kiln_value output = {.type = KILN_TENSOR, .pointer = &tensor};
  CHECK(succeeds(kiln_call(kiln_load(engine, request), NULL, &output, 1)) && numbers[2] == 10);
  kiln_close(engine);
}

SCENARIO(opencl_and_launches_a_kernel) {
  kiln_engine *engine = open_engine();
  kiln_request *request = request_for("opencl", "kernel void fill(global int *x) { *x = 7; }");
  kiln_request_add(request, "functions", "fill=void (int *)");
  kiln_value job = {.type = KILN_JOB, .job = kiln_submit(engine, request)};
  const char *script = "local x = require('kiln').device.open('opencl'):buffer('int', 1);\n"
                       "(...):wait():load().fill:launch({ grid = 1, block = 1 }, x)\n"
                       "return x:read()[0]";
  const kiln_value *result = kiln_result(kiln_run(engine, script, &job, 1), &error);
  CHECK(result && result->integer == 7);
  kiln_close(engine);
}

SCENARIO(generated_lua) {
  kiln_engine *engine = open_engine();
  kiln_job *module = kiln_load(engine, request_for("lua", "return function(n) return n + 1 end"));
  const kiln_value *result = kiln_result(kiln_call(module, NULL, &INTEGER(2), 1), &error);
  CHECK(result && result->integer == 3);
  kiln_close(engine);
}

SCENARIO(programs_through_kiln_run) {
  kiln_engine *engine = open_engine();
  setenv("WORD", "said", 1);
  kiln_value words[] = {TEXT("sh"), TEXT("-c"), TEXT("printf $WORD; exit 3")};
  kiln_job *job = kiln_run(engine, "return require('kiln').run(...)", &LIST(words), 1);
  const kiln_value *ran = kiln_result(job, &error);
  CHECK(is_text(kiln_get(ran, "stdout"), "said") && kiln_get(ran, "status")->integer == 3);
  kiln_close(engine);
}

SCENARIO(tuning_from_a_script) {
  kiln_engine *engine = open_engine();
  const char *script = "local function filler(n) return function(a) a.y:pointer()[0] = n end end\n"
                       "return require('kiln').tune { name = 'fill', reference = filler(7),\n"
                       "  arguments = { y = { type = 'i32', shape = 1, output = true } },\n"
                       "  candidates = { { name = 'wrong', call = filler(6) },\n"
                       "    { name = 'right', call = filler(7) } } }";
  int number = 0;
  DLTensor tensor = {&number, {kDLCPU, 0}, 1, {kDLInt, 32, 1}, (int64_t[]){1}, NULL, 0};
  kiln_value pair[] = {TEXT("y"), {.type = KILN_TENSOR, .pointer = &tensor}};
  kiln_value arguments = {.type = KILN_TABLE, .size = 1, .items = pair};
  CHECK(succeeds(kiln_call(kiln_run(engine, script, NULL, 0), NULL, &arguments, 1)) && number == 7);
  kiln_close(engine);
}
