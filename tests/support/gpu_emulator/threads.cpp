// Runs the threads of a kernel as coroutines. Blocks that may wait for each other run together, and warps
// take turns in a random order, so that a missing wait shows.
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <deque>
#include <random>
#include <vector>

#include "threads.h"

namespace {

constexpr size_t STACK_BYTES = 1 << 20;
constexpr unsigned short NOT_A_NUMBER = 0xFFFE;

struct Fiber {
  Thread thread;
  jmp_buf resume;
  bool done;
  Barrier* barrier;
  unsigned phase;
};

std::deque<Fiber> fibers;
Fiber* running;
jmp_buf scheduler;
void (*kernel)(const long long*);
const long long* arguments;
Barrier everyone;
unsigned gang_threads;

void serve() {
  for (;;) {
    running->done = true;
    yield();
    kernel(arguments);
  }
}

void add_fiber() {
  running = &fibers.emplace_back();
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = mmap(0, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, serve, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

// Returns whether it ended.
bool resume(Fiber& fiber) {
  if (fiber.done || (fiber.barrier && fiber.barrier->phase == fiber.phase)) return false;
  running = &fiber;
  if (!_setjmp(scheduler)) _longjmp(fiber.resume, 1);
  return running->done;
}

}  // namespace

Thread* this_thread() { return &running->thread; }

void yield() {
  if (!_setjmp(running->resume)) _longjmp(scheduler, 1);
}

void arrive_and_wait(Barrier* barrier, unsigned threads) {
  if (++barrier->waiting == threads) {
    barrier->waiting = 0, barrier->phase++;
    return;
  }
  running->barrier = barrier, running->phase = barrier->phase;
  yield();
  running->barrier = nullptr;
}

void meet_all() { arrive_and_wait(&everyone, gang_threads); }

extern "C" void launch(void (*entry)(const long long*), const long long* values, unsigned blocks, unsigned gang,
                       unsigned threads, unsigned shared_bytes) {
  kernel = entry, arguments = values, gang_threads = gang * threads;
  while (fibers.size() < gang_threads) add_fiber();
  const unsigned warps_per_block = (threads + 31) / 32;
  std::minstd_rand random;
  for (unsigned first = 0; first < blocks; first += gang) {
    std::vector<unsigned short> shared(gang * shared_bytes / 2, NOT_A_NUMBER);
    std::vector<Block> members(gang);
    std::vector<Warp> warps(gang * warps_per_block);
    for (unsigned n = 0; n < gang_threads; n++) {
      const unsigned block = n / threads, thread = n % threads;
      members[block].shared = (char*)shared.data() + block * shared_bytes;
      Warp* const warp = &warps[block * warps_per_block + thread / 32];
      fibers[n].thread = {{thread}, {first + block}, {threads}, {blocks}, warp, &members[block], &members[0], gang, 0};
      fibers[n].done = false;
    }
    for (unsigned left = gang_threads; left;) {
      const unsigned block = random() % gang, start = random() % warps_per_block * 32;
      for (unsigned turns = 1 << random() % 6; turns; turns--)
        for (unsigned thread = start; thread < start + 32 && thread < threads; thread++)
          left -= resume(fibers[block * threads + thread]);
    }
  }
}
