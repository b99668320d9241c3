// A stand-in for libcuda.so.1. Its users fetch every function through this one, which asks driver_double.py.

extern "C" {

void* (*double_resolve)(const char* symbol);

int cuGetProcAddress_v2(const char* symbol, void** function, int, unsigned long long, int* status) {
  *function = double_resolve(symbol);
  if (status) *status = !*function;
  return 0;
}
}
