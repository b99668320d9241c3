// Runs CUDA kernels on the CPU, one fiber per thread, and checks every access to memory.
//
// Kernels are compiled with -fsanitize=thread but linked against the hooks below, not against ThreadSanitizer.
// Blocks run one after another. One launch runs at a time: the caller holds a lock.

#include <dlfcn.h>
#include <elf.h>
#include <link.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <unordered_map>
#include <unordered_set>
#include <vector>

namespace {

constexpr unsigned MAX_THREADS = 1024, WARP = 32, SECTOR = 32;
constexpr size_t STACK_BYTES = 1 << 20;

enum Space : uint64_t { READ_ONLY, WRITABLE, SHARED, TABLE };
enum Access { READ, WRITE, ATOMIC };
enum State { READY, AT_BARRIER, AT_SHUFFLE, DONE };

// These two are mirrored in simulator.py.
struct Span { uint64_t start, size, element_size, space; };
struct Counts {
  uint64_t bytes_read, bytes_written, distinct_bytes_read, distinct_bytes_written, sectors_read, sectors_written;
};

// The last accesses to one element. An epoch ends at each barrier and with each block; 0 means never.
struct History {
  uint32_t write_epoch, read_epoch;
  uint16_t writer, reader;
  bool atomic;
};
constexpr uint16_t SEVERAL = 0xffff;

struct Region : Span {
  History* history;
  int number;
};

struct Fiber {
  void* start[5];
  void* resume[5];
  bool started;
  State state;
  void* waits_at;
  unsigned mask, offered, source_lane, received;
};

struct Module {
  void* handle;
  std::vector<Span> spans;
};

Fiber fibers[MAX_THREADS];
char* stacks;
unsigned fiber_count;
void* scheduler[5];

void (*entry)(void**);
void** arguments;
unsigned thread, block, threads, blocks;
uint32_t epoch, block_epoch;
std::vector<Region> regions;
Counts counts;
bool count_sectors, failed;
char message[512];
std::unordered_map<uint64_t, uint32_t> visits;  // by instruction and thread
std::unordered_set<uint64_t> requested_sectors;  // by instruction, visit, warp and sector

// swapcontext makes a system call on each switch, so ucontext only starts a fiber. With `noipa`, callers assume that
// a switch may change any register and any variable.
[[noreturn]] __attribute__((noipa)) void jump(void** to) { __builtin_longjmp(to, 1); }

__attribute__((noipa)) void switch_to(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void fiber_main() {
  if (__builtin_setjmp(fibers[fiber_count].start)) {
    entry(arguments);
    fibers[thread].state = DONE;
  }
  jump(scheduler);
}

__attribute__((noipa)) void add_fiber() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks + fiber_count * STACK_BYTES;
  context.uc_stack.ss_size = STACK_BYTES - fiber_count % 64 * 448;  // Staggered, to spread over the cache's sets.
  mprotect(context.uc_stack.ss_sp, 4096, PROT_NONE);
  makecontext(&context, fiber_main, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
  ++fiber_count;
}

void report(const char* problem) {
  snprintf(message, sizeof message, "thread %u of block %u %s", thread, block, problem);
  failed = true;
}

// Abandons the launch before the faulty access happens.
[[noreturn]] void fail(const char* problem) {
  report(problem);
  jump(scheduler);
}

[[noreturn]] void fail(const char* fault, Access access, const Region* region, uint64_t address, uint64_t size) {
  char where[96], text[320];
  if (!region)
    snprintf(where, sizeof where, "outside every array");
  else if (region->space == SHARED)
    snprintf(where, sizeof where, "at byte %ld of a shared array of %lu", address - region->start, region->size);
  else
    snprintf(where, sizeof where, "at byte %ld of array %d, which has %lu", address - region->start, region->number,
             region->size);
  snprintf(text, sizeof text, "%s %lu bytes %s: %s", access == READ ? "reads" : "writes", size, where, fault);
  fail(text);
}

void wait(State state, void* place) {
  fibers[thread].state = state;
  fibers[thread].waits_at = place;
  switch_to(fibers[thread].resume, scheduler);
}

uint64_t mix(uint64_t hash, uint64_t value) {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15;
  return hash ^ hash >> 29;
}

// The nth visits of a warp's threads to one instruction make one request, which pays for each sector that it touches.
void tally_sectors(Access access, const Region& region, uint64_t address, uint64_t size, void* instruction) {
  const uint64_t site = mix(0, uint64_t(instruction));
  const uint64_t request = mix(mix(mix(site, visits[mix(site, thread)]++), thread / WARP), region.number);
  const uint64_t offset = address - region.start;  // A device aligns its arrays to a sector, where NumPy does not.
  for (uint64_t sector = offset / SECTOR; sector <= (offset + size - 1) / SECTOR; ++sector)
    if (requested_sectors.insert(mix(request, sector)).second)
      ++(access == READ ? counts.sectors_read : counts.sectors_written);
}

// The region that starts at or before the address, or else the first.
Region* nearest(uint64_t address) {
  auto after = std::upper_bound(regions.begin(), regions.end(), address,
                                [](uint64_t address, const Region& region) { return address < region.start; });
  return regions.empty() ? nullptr : &*(after == regions.begin() ? after : after - 1);
}

bool unordered(uint32_t other_epoch, uint16_t other) {
  return other_epoch && (other_epoch < block_epoch || (other_epoch == epoch && other != thread));
}

__attribute__((noinline)) void check(Access access, uint64_t address, uint64_t size, bool aligned, void* instruction) {
  Region* region = nearest(address);
  // An atomic on a small element works on the word around it, which a device's allocation always has.
  const uint64_t slack = access == ATOMIC && region ? -region->size % 4 : 0;
  if (!region || address < region->start || address - region->start + size > region->size + slack) {
    if (region && region != &regions.back() && address > region->start &&
        region[1].start - address < address - region->start - region->size)
      ++region;
    fail("out of bounds", access, region, address, size);
  }
  if (aligned && address % size) fail("misaligned", access, region, address, size);
  if (access != READ && (region->space == READ_ONLY || region->space == TABLE))
    fail("the array is read-only", access, region, address, size);
  if (region->space == TABLE) return;

  const bool shared = region->space == SHARED;
  const uint64_t element = region->element_size;
  if (!region->history) region->history = static_cast<History*>(calloc(region->size / element + 4, sizeof(History)));
  if (!region->history) fail("needs more memory than the simulator can get");
  if (!shared) {
    (access == READ ? counts.bytes_read : counts.bytes_written) += size;
    if (count_sectors) tally_sectors(access, *region, address, size, instruction);
  }
  const char* race = shared ? "a race in shared memory; is a barrier missing?" : "a race in global memory";
  History* history = region->history + (address - region->start) / element;
  for (uint64_t done = 0; done < size; done += element, ++history) {
    History& last = *history;
    if (shared && last.write_epoch < block_epoch) {
      if (access == READ) fail("no thread has written there yet; is a barrier missing?", access, region, address, size);
      last = History{};
    }
    if (unordered(last.write_epoch, last.writer) && !(access == ATOMIC && last.atomic))
      fail(race, access, region, address, size);
    if (access == READ) {
      if (!shared && !last.read_epoch) counts.distinct_bytes_read += element;
      // A read by an earlier block is remembered, since it races with every later write.
      if (last.read_epoch && last.read_epoch < block_epoch) continue;
      last.reader = last.read_epoch == epoch && last.reader != thread ? SEVERAL : thread;
      last.read_epoch = epoch;
    } else {
      if (unordered(last.read_epoch, last.reader)) fail(race, access, region, address, size);
      if (!shared && !last.write_epoch) counts.distinct_bytes_written += element;
      if (last.write_epoch && last.write_epoch < block_epoch) continue;
      last.writer = last.write_epoch == epoch && last.writer != thread ? SEVERAL : thread;
      last.write_epoch = epoch;
      last.atomic = access == ATOMIC;
    }
  }
}

inline void watch(Access access, void* address, uint64_t size, bool aligned, void* instruction) {
  if (uint64_t(static_cast<char*>(address) - stacks) / STACK_BYTES != thread)
    check(access, uint64_t(address), size, aligned, instruction);
}

// Runs a warp until each of its threads has ended or is at a barrier.
void run_warp(unsigned first) {
  const unsigned end = std::min(first + WARP, threads);
  for (bool shuffled = true; shuffled;) {
    for (thread = first; thread < end; ++thread) {
      Fiber& fiber = fibers[thread];
      if (fiber.state != READY) continue;
      const bool started = fiber.started;
      fiber.started = true;
      switch_to(scheduler, started ? fiber.resume : fiber.start);
      if (failed) return;
    }
    unsigned present = 0;
    for (thread = first; thread < end; ++thread)
      present |= unsigned(fibers[thread].state == AT_SHUFFLE) << thread % WARP;
    for (thread = first; thread < end; ++thread) {
      Fiber& fiber = fibers[thread];
      if (fiber.state != AT_SHUFFLE) continue;
      if (fiber.mask & ~present) return report("waits at a shuffle that a thread of its mask never reaches");
      if (!(fiber.mask >> fiber.source_lane & 1)) return report("shuffles from a thread outside its mask");
      fiber.received = fibers[first + fiber.source_lane].offered;
      fiber.state = READY;
    }
    shuffled = present;
  }
}

void run_block() {
  block_epoch = ++epoch;
  if (count_sectors) visits.clear(), requested_sectors.clear();
  for (unsigned i = 0; i < threads; ++i) fibers[i].state = READY, fibers[i].started = false;
  for (;; ++epoch) {
    for (unsigned first = 0; first < threads && !failed; first += WARP) run_warp(first);
    const Fiber* waiting = std::find_if(fibers, fibers + threads, [](Fiber& fiber) { return fiber.state != DONE; });
    if (failed || waiting == fibers + threads) return;
    for (thread = 0; thread < threads; ++thread) {
      if (fibers[thread].state == DONE || fibers[thread].waits_at != waiting->waits_at)
        return report("never reaches a barrier that other threads wait at");
      fibers[thread].state = READY;
    }
  }
}

}  // namespace

extern "C" {

// Loads compiled kernels, given the file's bytes too: its symbols say where each shared array lies.
Module* sim_open(const char* path, const char* image) {
  void* handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!handle) return snprintf(message, sizeof message, "%s", dlerror()), nullptr;
  link_map* map;
  dlinfo(handle, RTLD_DI_LINKMAP, &map);
  auto* module = new Module{handle, {}};
  auto* header = reinterpret_cast<const Elf64_Ehdr*>(image);
  auto* sections = reinterpret_cast<const Elf64_Shdr*>(image + header->e_shoff);
  for (auto* table = sections; table < sections + header->e_shnum; ++table) {
    if (table->sh_type != SHT_SYMTAB) continue;
    auto* symbols = reinterpret_cast<const Elf64_Sym*>(image + table->sh_offset);
    for (auto* symbol = symbols; symbol < symbols + table->sh_size / sizeof *symbol; ++symbol)
      if (ELF64_ST_TYPE(symbol->st_info) == STT_OBJECT && symbol->st_size && symbol->st_shndx < header->e_shnum)
        module->spans.push_back({map->l_addr + symbol->st_value, symbol->st_size, 1,
                                 sections[symbol->st_shndx].sh_type == SHT_NOBITS ? SHARED : TABLE});
  }
  return module;
}

void* sim_find(Module* module, const char* symbol) { return dlsym(module->handle, symbol); }

void sim_close(Module* module) {
  dlclose(module->handle);
  delete module;
}

const char* sim_message() { return message; }

// Gives 0, or 1 after a fault that sim_message describes. The spans, which are all of global memory, do not overlap.
int sim_launch(Module* module, void (*kernel)(void**), unsigned grid, unsigned block_size, void** kernel_arguments,
               const Span* spans, unsigned span_count, Counts* result, bool sectors) {
  if (!grid || !block_size || block_size > MAX_THREADS)
    return snprintf(message, sizeof message, "no device launches %u blocks of %u threads", grid, block_size), 1;
  if (!stacks) {
    void* memory = mmap(nullptr, MAX_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) return snprintf(message, sizeof message, "there is no memory for the threads' stacks"), 1;
    madvise(memory, MAX_THREADS * STACK_BYTES, MADV_NOHUGEPAGE);
    stacks = static_cast<char*>(memory);
  }
  while (fiber_count < block_size) add_fiber();

  entry = kernel, arguments = kernel_arguments, threads = block_size, blocks = grid;
  counts = {}, count_sectors = sectors, failed = false, epoch = 0;
  regions.clear();
  for (unsigned i = 0; i < span_count; ++i)
    if (spans[i].size) regions.push_back({spans[i], nullptr, int(i)});
  for (const Span& span : module->spans) regions.push_back({span, nullptr, -1});
  std::sort(regions.begin(), regions.end(), [](const Region& a, const Region& b) { return a.start < b.start; });
  for (block = 0; block < blocks && !failed; ++block) run_block();
  for (Region& region : regions) free(region.history);
  *result = counts;
  return failed;
}

#define CALLER __builtin_return_address(0)

unsigned sim_thread() { return thread; }
unsigned sim_block() { return block; }
unsigned sim_threads() { return threads; }
unsigned sim_blocks() { return blocks; }
void sim_atomic(void* address, unsigned size) { watch(ATOMIC, address, size, true, CALLER); }
bool sim_is_shared(void* address) { return nearest(uint64_t(address))->space == SHARED; }
void __syncthreads() { wait(AT_BARRIER, CALLER); }

unsigned sim_shuffle(unsigned mask, unsigned value, unsigned source_lane) {
  Fiber& fiber = fibers[thread];
  fiber.mask = mask, fiber.offered = value, fiber.source_lane = source_lane;
  wait(AT_SHUFFLE, CALLER);
  return fiber.received;
}

float half_bits_to_float(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float finite = std::ldexp(float(exponent ? fraction + 1024 : fraction), std::max(exponent, 1) - 25);
  const float size = exponent < 31 ? finite : fraction ? NAN : INFINITY;
  return bits >> 15 ? -size : size;
}

uint16_t float_to_half_bits(float value) {
  if (std::isnan(value)) return 0x7fff;
  const int sign = std::signbit(value) << 15;
  const float size = std::fabs(value);
  if (size >= 65520) return sign | 0x7c00;
  const int exponent = size < 0x1p-14f ? -14 : std::ilogb(size);
  // The leading bit, and any carry from rounding, add into the exponent's field.
  return sign | (((exponent + 14) << 10) + int(std::rint(std::ldexp(size, 10 - exponent))));
}

// A volatile store says that any of several writers may win, so it is checked as an atomic.
#define HOOKS(size)                                                                                \
  void __tsan_read##size(void* address) { watch(READ, address, size, true, CALLER); }              \
  void __tsan_write##size(void* address) { watch(WRITE, address, size, true, CALLER); }            \
  void __tsan_volatile_read##size(void* address) { watch(READ, address, size, true, CALLER); }     \
  void __tsan_volatile_write##size(void* address) { watch(ATOMIC, address, size, true, CALLER); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(void* address, size_t size) { watch(READ, address, size, false, CALLER); }
void __tsan_write_range(void* address, size_t size) { watch(WRITE, address, size, false, CALLER); }
void __tsan_init() {}

}  // extern "C"
