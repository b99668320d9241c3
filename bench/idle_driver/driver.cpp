// A CUDA driver, CuPy runtime and cuBLAS that count their calls and do nothing else. See idle_driver.py.

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <utility>

typedef std::uintptr_t Word;

// What a function does besides being counted. The order is that of `Answer` in idle_driver.py.
enum Answer {
  ZERO, ONE, NONE, HANDLE, HANDLE_FIRST, HANDLE_SECOND, ZERO_SECOND, ZERO_THIRD, DEVICE_MEMORY, HOST_MEMORY, COPY
};

constexpr int MOST_FUNCTIONS = 2048, DEVICE_TO_HOST = 2;

extern "C" {
long idle_counts[MOST_FUNCTIONS];
int idle_answers[MOST_FUNCTIONS];
void* idle_functions[MOST_FUNCTIONS];
void* (*idle_resolve)(const char* symbol);
Word idle_none;  // Python's None
void (*idle_incref)(Word);

int cuGetProcAddress_v2(const char* symbol, void** function, int, unsigned long long, int* status) {
  *function = idle_resolve(symbol);
  if (status) *status = 0;
  return 0;
}
}

static Word handles = 0x1000, device_memory = Word(1) << 44;

static Word answer(int number, Word first, Word second, Word third, Word fourth) {
  ++idle_counts[number];
  switch (idle_answers[number]) {
    case ONE: return 1;
    case HANDLE: return ++handles;
    case HANDLE_FIRST: *(Word*)first = ++handles; return 0;
    case HANDLE_SECOND: *(Word*)second = ++handles; return 0;
    case ZERO_SECOND: *(int*)second = 0; return 0;
    case ZERO_THIRD: *(Word*)third = 0; return 0;
    case DEVICE_MEMORY: return std::exchange(device_memory, device_memory + (first + 511) / 512 * 512);
    case HOST_MEMORY: return Word(std::malloc(first));
    case COPY:
      if (int(fourth) == DEVICE_TO_HOST) std::memset((void*)first, 0, third);
      [[fallthrough]];
    case NONE: idle_incref(idle_none); return idle_none;
    default: return 0;
  }
}

template <int NUMBER> static Word function(Word first, Word second, Word third, Word fourth) {
  return answer(NUMBER, first, second, third, fourth);
}

template <int... NUMBERS> static bool listed(std::integer_sequence<int, NUMBERS...>) {
  void* all[] = {(void*)function<NUMBERS>...};
  return std::memcpy(idle_functions, all, sizeof all);
}

static bool ready = listed(std::make_integer_sequence<int, MOST_FUNCTIONS>());
