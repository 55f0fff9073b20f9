/* Runs the blocks of kernels for mock_cuda.cc. Each of their threads is a coroutine, and one thread of the CPU has them all.
 * They take turns in reverse order, and only where they wait. */
#undef _FORTIFY_SOURCE /* It would refuse a jump to another stack. */
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <functional>
#include <vector>

#include "mock_device.h"

coordinates mock_here;

namespace mock {

constexpr unsigned WARP = 32;

struct Block;

struct Thread {
    enum { READY, MEETS_BLOCK, MEETS_LANES, EXITED } state;
    /* What it has brought to a meeting, and then what it takes away. */
    unsigned long long value;
    unsigned mask;
    int lane;
    jmp_buf resume;
};

static jmp_buf scheduler;
static Block *running_block;
static Thread *running;
static std::vector<Thread *> idle_threads;

__attribute__((noinline)) static void suspend() {
    if (!_setjmp(running->resume)) _longjmp(scheduler, 1);
}

__attribute__((noinline)) static void resume(Thread *thread) {
    running = thread;
    if (!_setjmp(scheduler)) _longjmp(thread->resume, 1);
}

struct Block {
    const std::function<void()> *kernel;
    coordinates where;
    std::vector<Thread *> threads;

    Block(const std::function<void()> *kernel, coordinates where) : kernel(kernel), where(where) {
        while (idle_threads.size() < where.threads.x) idle_threads.push_back(new_thread());
        threads.assign(idle_threads.end() - where.threads.x, idle_threads.end());
        idle_threads.resize(idle_threads.size() - threads.size());
        for (Thread *thread : threads) thread->state = Thread::READY;
    }

    /* Gives each thread a few turns, and returns whether all have exited. */
    bool run() {
        running_block = this, mock_here = where;
        for (int turn = 0; turn < 8; turn++) {
            for (unsigned i = threads.size(); i--;)
                if (threads[i]->state == Thread::READY) mock_here.thread.x = i, resume(threads[i]);
            for (unsigned i = 0; i < threads.size(); i++)
                if (threads[i]->state == Thread::MEETS_LANES) end_meeting_of_lanes(i - i % WARP, threads[i]->mask);
            if (end_meeting_of_block() == 0) return idle_threads.insert(idle_threads.end(), threads.begin(), threads.end()), true;
        }
        return false;
    }

private:
    void end_meeting_of_lanes(unsigned first, unsigned mask) {
        unsigned long long values[WARP] = {}, ballot = 0, present = 0;
        for (unsigned lane = 0; lane < WARP && first + lane < threads.size(); lane++) {
            Thread *thread = threads[first + lane];
            if (!(mask >> lane & 1) || thread->state == Thread::EXITED) continue;
            if (thread->state != Thread::MEETS_LANES || thread->mask != mask) return;
            values[lane] = thread->value, ballot |= (thread->value ? 1ull : 0) << lane, present |= 1ull << lane;
        }
        for (unsigned lane = 0; lane < WARP; lane++) {
            if (!(present >> lane & 1)) continue;
            Thread *thread = threads[first + lane];
            thread->value = thread->lane < 0 ? ballot : values[thread->lane], thread->state = Thread::READY;
        }
    }

    /* Returns how many threads have not exited. */
    unsigned end_meeting_of_block() {
        unsigned alive = 0, present = 0, count = 0;
        for (Thread *thread : threads) {
            alive += thread->state != Thread::EXITED;
            if (thread->state == Thread::MEETS_BLOCK) present++, count += thread->value;
        }
        for (Thread *thread : threads)
            if (present == alive && thread->state == Thread::MEETS_BLOCK) thread->value = count, thread->state = Thread::READY;
        return alive;
    }

    static void run_kernels() {
        for (;; running->state = Thread::EXITED) suspend(), (*running_block->kernel)();
    }

    /* Switching contexts takes a system call, so that is done only once, and later switches are jumps. */
    __attribute__((noinline)) static Thread *new_thread() {
        constexpr size_t STACK = 32 << 10;
        ucontext_t context;
        getcontext(&context);
        context.uc_stack = {mmap(nullptr, STACK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 0, STACK};
        makecontext(&context, run_kernels, 0);
        running = new Thread;
        if (!_setjmp(scheduler)) setcontext(&context);
        return running;
    }
};

} // namespace mock

void mock_yield() { mock::suspend(); }

unsigned mock_meet_block(bool is_true) {
    mock::running->state = mock::Thread::MEETS_BLOCK, mock::running->value = is_true;
    return mock::suspend(), mock::running->value;
}

unsigned long long mock_meet_lanes(unsigned mask, unsigned long long value, int lane) {
    mock::Thread *own = mock::running;
    own->state = mock::Thread::MEETS_LANES, own->mask = mask, own->value = value, own->lane = lane;
    return mock::suspend(), own->value;
}
