/* A stand-in for NVIDIA's driver of the CUDA version VERSION. It has the entry points of that version
   alone, and succeeds without computing. So it shows whether the real bindings start, and no values. */
#include <stdlib.h>
#include <string.h>

#define CONTEXT ((void *)0x100000)
enum { INVALID_VALUE = 1, INVALID_IMAGE = 200 };
enum { MULTIPROCESSORS = 16, MAJOR = 75, MINOR = 76, USES_HOST_PAGE_TABLES = 100 };
enum { MEMORY_TYPE = 2, DEVICE_MEMORY = 2 };

static __thread int depth;

int cuInit(void) { return 0; }
int cuDriverGetVersion(int *version) { *version = VERSION; return 0; }

static int zero(int *result) { *result = 0; return 0; }
static int one(int *result) { *result = 1; return 0; }
static int handle(void **result) { *result = malloc(8); return 0; }
static int allocate(void **result, size_t size) { return posix_memalign(result, 256, size); }
static int device_name(char *name) { strcpy(name, "Stub T4"); return 0; }
static int total_memory(size_t *size) { *size = 16UL << 30; return 0; }
static int error_text(int error, const char **text) { *text = "a stub's error"; return 0; }
static int primary_context(void **context) { *context = CONTEXT; return 0; }
static int current_context(void **context) { *context = depth ? CONTEXT : 0; return 0; }
static int push_context(void) { depth++; return 0; }
static int pop_context(void) { depth--; return 0; }
static int stream_context(void *stream, void **context) { return primary_context(context); }
static int is_capturing(void *stream, int *status) { return zero(status); }

static int device_attribute(int *value, int which) {
  *value = which == MAJOR ? 7 : which == MINOR ? 5 : which == MULTIPROCESSORS ? 40 : which != USES_HOST_PAGE_TABLES;
  return 0;
}

static int pointer_attributes(unsigned count, int *which, int **values) {
  for (unsigned i = 0; i < count; i++) *values[i] = which[i] == MEMORY_TYPE ? DEVICE_MEMORY : 0;
  return 0;
}

/* It refuses the machine code of CUDA 13's ptxas. */
static int load_module(void **module, const char *image) {
  return VERSION < 13000 && !memcmp(image, "\177ELF", 4) ? INVALID_IMAGE : handle(module);
}

int cuGetProcAddress_v2(const char *name, void **found, int since, unsigned long flags, int *status) {
  const struct { const char *name; void *function; } entries[] = {
      {"cuCtxGetCurrent", current_context},
      {"cuCtxGetDevice", zero},
      {"cuCtxPopCurrent", pop_context},
      {"cuCtxPushCurrent", push_context},
      {"cuDeviceGet", zero},
      {"cuDeviceGetAttribute", device_attribute},
      {"cuDeviceGetCount", one},
      {"cuDeviceGetName", device_name},
      {"cuDevicePrimaryCtxRetain", primary_context},
      {"cuDeviceTotalMem", total_memory},
      {"cuDriverGetVersion", cuDriverGetVersion},
      {"cuEventCreate", handle},
      {"cuGetErrorName", error_text},
      {"cuGetErrorString", error_text},
      {"cuGetProcAddress", cuGetProcAddress_v2},
      {"cuMemAllocFromPoolAsync", allocate},
      {"cuMemHostAlloc", allocate},
      {"cuMemPoolCreate", handle},
      {"cuModuleGetFunction", handle},
      {"cuModuleLoadDataEx", load_module},
      {"cuOccupancyMaxActiveBlocksPerMultiprocessor", one},
      {"cuPointerGetAttributes", pointer_attributes},
      {"cuStreamCreate", handle},
      {"cuStreamGetCtx", stream_context},
      {"cuStreamIsCapturing", is_capturing},
  };
  *found = 0;
  if (since > VERSION) return INVALID_VALUE;
  if (status) *status = 0;
  *found = cuInit; /* which does nothing, and succeeds */
  for (size_t i = 0; i < sizeof entries / sizeof *entries; i++)
    if (!strcmp(name, entries[i].name)) *found = entries[i].function;
  return 0;
}
