// As much of NVIDIA's driver as Triton calls. Each launch goes to a function of Python's.

#include <stdint.h>

typedef int (*Launcher)(const void* config, void* function, void** arguments);

Launcher launcher;
char last_error[1024];

int cuLaunchKernelEx(const void* config, void* function, void** arguments, void** extra) {
  return launcher(config, function, arguments);
}

int cuGetErrorString(int code, const char** text) { return *text = last_error, 0; }

// A module and its one function are known by the same number.
int cuModuleLoadData(uintptr_t* module, const void* image) {
  static uintptr_t loaded;
  return *module = ++loaded, 0;
}
int cuModuleGetFunction(uintptr_t* function, uintptr_t module) { return *function = module, 0; }

// Host memory is the card's memory.
int cuPointerGetAttribute(uint64_t* address, int attribute, uint64_t pointer) {
  return *address = pointer, 0;
}

// Triton asks only to see that a kernel fits the card, so every limit is a generous one.
int cuDeviceGetAttribute(int* value) { return *value = 1 << 16, 0; }
int cuFuncGetAttribute(int* value) { return *value = 1024, 0; }

int cuCtxGetCurrent(uintptr_t* context) { return *context = 1, 0; }
int cuCtxGetDevice(int* device) { return *device = 0, 0; }
int cuDeviceGet(int* device) { return *device = 0, 0; }
int cuDriverGetVersion(int* version) { return *version = 13000, 0; }
int cuStreamIsCapturing(void* stream, int* status) { return *status = 0, 0; }

#define SUCCEEDS(name) \
  int name(void) { return 0; }
SUCCEEDS(cuInit)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuModuleUnload)
