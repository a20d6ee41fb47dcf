// Threads: starting the runs that are next, and telling the event loop of those that ended.
//
// One warm thread drains the queues. Another is woken only when the current run blocks or proves slow.
#include <sched.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "core.h"

#define TICK (2 * MS)
#define FAST_LIMIT (3 * MS)       // A run older than this no longer keeps others from starting.
#define SILENT_LIMIT (50 * MS)    // A turn is taken back from a run that passes no checkpoint.
#define BATCH_LIMIT (MS / 2)      // How long a result may wait for others to join it.
#define STUCK_LIMIT (100 * MS)    // Past its deadline by this much, a run in a file call is given up.
#define IDLE_LIMIT (10 * SECOND)  // An idle thread ends, except the last.
#define STACK_BYTES (4 << 20)

struct Thread { Thread *next; pthread_cond_t wake; bool woken; };

static void condition_init(pthread_cond_t *condition) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &attributes);
}

void condition_wait(pthread_cond_t *condition, pthread_mutex_t *lock, int64_t until) {
    struct timespec time = to_timespec(until);
    if (until == NEVER) pthread_cond_wait(condition, lock);
    else pthread_cond_timedwait(condition, lock, &time);
}

static bool spawn(Runner *runner, void *(*main)(void *)) {
    // Signals are for the event loop, apart from those by which wasmtime catches traps.
    sigset_t blocked, before;
    sigfillset(&blocked);
    int traps[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE};
    for (int i = 0; i < 4; i++) sigdelset(&blocked, traps[i]);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_t thread;
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    bool started = pthread_create(&thread, &attributes, main, runner) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    runner->threads += started;
    return started;
}

static void *thread_end(Runner *runner) {
    runner->threads--;
    pthread_cond_signal(&runner->thread_ended);
    pthread_mutex_unlock(&runner->lock);
    return NULL;
}

void runner_signal(Runner *runner) {
    if (runner->signalled || !(runner->first_done || runner->requests)) return;
    runner->signalled = true;
    eventfd_write(runner->event_fd, 1);
}

void runner_rouse(Runner *runner) {
    runner->active = true;
    if (runner->ticker_asleep) pthread_cond_signal(&runner->ticker_wake);
    runner->ticker_asleep = false;
}

void runner_finish(Runner *runner, Run *run) {
    run->next = NULL;
    if (runner->first_done) runner->last_done->next = run;
    else runner->first_done = run, runner->done_since = now_ns();
    runner->last_done = run;
}

static Run *begin(Runner *runner, Thread *thread) {
    Run *run = queues_next(runner);
    if (!run || !memory_admit(run)) return NULL;
    Container *container = run->container;
    queues_take(run);
    run->dense = container->module->dense.pre && runner->dense_running < DENSE_SLOTS;
    run->wake = &thread->wake;
    run->next = runner->live;
    runner->live = run;
    queue_of(run)->running++;
    container->running++, runner->running++, runner->dense_running += run->dense, runner->lanes[WAITING]++;
    run_set_lane(run, FAST);
    return run;
}

static void end(Runner *runner, Run *run) {
    Run **link = &runner->live;
    while (*link != run) link = &(*link)->next;
    *link = run->next;
    queue_of(run)->running--;
    run->container->running--, runner->running--, runner->dense_running -= run->dense;
    memory_release(run);
    run_set_lane(run, WAITING);
    runner->lanes[WAITING]--;
    if (run->wake_fd >= 0) close(run->wake_fd);
    runner_finish(runner, run);
}

// Returns whether there may be work. The most recently used thread is the first to be woken.
static bool rest(Runner *runner, Thread *thread) {
    thread->woken = false;
    thread->next = runner->idle;
    runner->idle = thread;
    int64_t until = runner->threads > 2 ? now_ns() + IDLE_LIMIT : NEVER;
    while (!thread->woken && !runner->stopping && now_ns() < until) condition_wait(&thread->wake, &runner->lock, until);
    if (thread->woken) return true;
    Thread **link = &runner->idle;
    while (*link != thread) link = &(*link)->next;
    *link = thread->next;
    return false;
}

static void *work(void *argument) {
    Runner *runner = argument;
    Thread thread;
    condition_init(&thread.wake);
    pthread_setname_np(pthread_self(), "wagid-guest");
    // A batch thread does not preempt its waker, so the loop queues all it has read before any of it runs.
    pthread_setschedparam(pthread_self(), SCHED_BATCH, &(struct sched_param){0});
    int64_t cpu_mark = clock_ns(CLOCK_THREAD_CPUTIME_ID);
    pthread_mutex_lock(&runner->lock);
    do {
        for (Run *run; (run = begin(runner, &thread));) {
            runner->searching--;
            if (runner->first_done && run->since - runner->done_since > BATCH_LIMIT) runner_signal(runner);
            pthread_mutex_unlock(&runner->lock);
            run->cpu_mark = cpu_mark;
            instance_run(run);
            cpu_charge(run);
            cpu_mark = run->cpu_mark;
            pthread_mutex_lock(&runner->lock);
            runner->searching++;
            end(runner, run);
        }
        runner->searching--;
        if (runner->first_done && !runner->signalled) {
            // Not under the lock, which the loop wants as soon as it wakes.
            runner->signalled = true;
            pthread_mutex_unlock(&runner->lock);
            eventfd_write(runner->event_fd, 1);
            pthread_mutex_lock(&runner->lock);
        }
    } while ((!runner->searching && queues_next(runner) && ++runner->searching) || rest(runner, &thread));
    return thread_end(runner);
}

void runner_offer(Runner *runner) {
    if (runner->searching || runner->stopping || !queues_next(runner)) return;
    Thread *thread = runner->idle;
    if (thread) {
        runner->idle = thread->next;
        thread->woken = true;
        pthread_cond_signal(&thread->wake);
    }
    runner->searching += thread || spawn(runner, work);
}

// Nothing can interrupt a file call, such as one on a dead network mount. Its caller is answered now,
// and the run keeps its thread and its memory until the call returns.
static void give_up(Runner *runner, Run *run) {
    Run *notice = calloc(1, sizeof *notice);
    if (!notice) return;
    notice->done = run->done;
    run->done = NULL;
    run_stop(notice, run->cancelled ? CANCELLED : TIMEOUT, "stuck in a file operation");
    runner_finish(runner, notice);
}

// Returns whether any run is executing, and so needs the epoch to advance.
static bool watch_live(Runner *runner, int64_t now) {
    bool executing = false;
    for (Run *run = runner->live; run; run = run->next) {
        if (run->lane == FAST && now - run->since > FAST_LIMIT) {
            queues_yield(run, now + (now - run->since));
            run_set_lane(run, FREE);
        }
        if (run->lane == SLOW && now - run->seen > SILENT_LIMIT) run_set_lane(run, FREE);
        bool overdue = run->cancelled ? now - run->seen > STUCK_LIMIT : now - STUCK_LIMIT > run->deadline;
        if (run->in_stock && run->done && overdue) give_up(runner, run);
        executing |= run->lane != WAITING && (run->done || !run->in_stock);
    }
    return executing;
}

static void *tick(void *argument) {
    Runner *runner = argument;
    pthread_setname_np(pthread_self(), "wagid-ticker");
    pthread_mutex_lock(&runner->lock);
    while (!runner->stopping || runner->running) {
        int64_t now = now_ns(), until = queues_expire(runner, now);
        bool busy = watch_live(runner, now) || runner->active;
        runner_offer(runner);
        if (runner->requests || now - runner->done_since > BATCH_LIMIT || !runner->lanes[FAST]) runner_signal(runner);
        for (int kind = 0; kind < ENGINE_KINDS; kind++)
            if (runner->engines[kind]) wasmtime_engine_increment_epoch(runner->engines[kind]->wasm);
        runner->active = false;
        runner->ticker_asleep = !busy;
        condition_wait(&runner->ticker_wake, &runner->lock, busy || runner->stopping ? now + TICK : until);
    }
    return thread_end(runner);
}

bool runner_start(Runner *runner) {
    cpu_set_t cores;
    runner->cores = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
    pthread_mutex_init(&runner->lock, NULL);
    condition_init(&runner->ticker_wake);
    condition_init(&runner->thread_ended);
    runner->event_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    pthread_mutex_lock(&runner->lock);
    bool started = runner->event_fd >= 0 && spawn(runner, tick);
    pthread_mutex_unlock(&runner->lock);
    return started;
}

// Returns false if a thread is stuck in a file call; the runner must then never be freed.
bool runner_stop(Runner *runner) {
    runner_cancel(runner, 0, NULL);
    pthread_mutex_lock(&runner->lock);
    int64_t until = now_ns() + (runner->stopping ? 0 : 2 * SECOND);
    runner->stopping = true;
    pthread_cond_signal(&runner->ticker_wake);
    for (Thread *thread = runner->idle; thread; thread = thread->next) pthread_cond_signal(&thread->wake);
    while (runner->threads && now_ns() < until) condition_wait(&runner->thread_ended, &runner->lock, until);
    bool stopped = !runner->threads;
    pthread_mutex_unlock(&runner->lock);
    return stopped;
}

bool runner_submit(Run *run) {
    Container *container = run->container;
    Runner *runner = container->runner;
    run->deadline = container->timeout ? now_ns() + container->timeout : NEVER;
    run->wake_fd = -1;
    pthread_mutex_lock(&runner->lock);
    run->id = ++runner->last_id;
    bool accepted = !runner->stopping && (run->outcome != OK || queues_push(run));
    if (accepted && run->outcome != OK) {  // Known to fail, but told like any other result.
        runner_finish(runner, run);
        runner_signal(runner);
    } else if (accepted) {
        runner_offer(runner);
        runner_rouse(runner);
    }
    pthread_mutex_unlock(&runner->lock);
    return accepted;
}

void runner_cancel(Runner *runner, uint64_t id, const Container *only) {
    pthread_mutex_lock(&runner->lock);
    queues_cancel(runner, id, only);
    for (Run *run = runner->live; run; run = run->next) {
        if ((id && run->id != id) || (only && run->container != only)) continue;
        run->cancelled = true;
        pthread_cond_signal(run->wake);
        if (run->wake_fd >= 0) eventfd_write(run->wake_fd, 1);
    }
    runner_signal(runner);
    pthread_mutex_unlock(&runner->lock);
}

void runner_answer(Runner *runner, uint64_t id, Response *response) {
    pthread_mutex_lock(&runner->lock);
    Run *run = runner->live;
    while (run && run->id != id) run = run->next;
    if (run && !run->response) run->response = response, pthread_cond_signal(run->wake);
    else free(response);
    pthread_mutex_unlock(&runner->lock);
}

Run *runner_collect(Runner *runner, Request **requests) {
    eventfd_t ignored;
    eventfd_read(runner->event_fd, &ignored);
    pthread_mutex_lock(&runner->lock);
    Run *done = runner->first_done;
    *requests = runner->requests;
    runner->first_done = NULL, runner->requests = NULL, runner->signalled = false;
    pthread_mutex_unlock(&runner->lock);
    return done;
}
