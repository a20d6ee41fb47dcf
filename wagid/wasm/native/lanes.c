// How a live run waits and shares the CPU. Every wait here ends at the deadline or on cancellation.
//
// Slow runs take turns, one per core, and the rest of them are parked. So however many guests spin,
// the kernel sees few runnable threads, and the event loop and short runs get the CPU at once.
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/eventfd.h>

#include "core.h"

#define TURN (5 * MS)
#define FREE_CPU MS  // A run needs no turn until it has used this much.

// The first reason to stop is the one that is reported.
bool run_stop(Run *run, Outcome outcome, const char *format, ...) {
    if (run->outcome != OK) return false;
    run->outcome = outcome;
    va_list arguments;
    va_start(arguments, format);
    if (vasprintf(&run->detail, format, arguments) < 0) run->detail = NULL;
    va_end(arguments);
    return false;
}

bool run_may_continue(Run *run) {
    if (run->cancelled) return run_stop(run, CANCELLED, "cancelled");
    if (now_ns() < run->deadline) return true;
    return run_stop(run, TIMEOUT, "ran past its time limit of %gs", (double)run->container->timeout / SECOND);
}

// Turns go round the containers first, a container's routes second and a route's runs third.
static bool comes_before(const Run *run, const Run *other) {
    if (run->container != other->container) return run->container->last_turn < other->container->last_turn;
    if (run->queue != other->queue) return queue_of(run)->last_turn < queue_of(other)->last_turn;
    return run->since < other->since;
}

static Run *next_in_turn(Runner *runner) {
    Run *best = NULL;
    for (Run *run = runner->live; run; run = run->next)
        if (run->lane == PARKED && (!best || comes_before(run, best))) best = run;
    return best;
}

static void move(Runner *runner, Run *run, Lane lane) {
    runner->lanes[run->lane]--, runner->lanes[lane]++;
    run->lane = lane;
    if (lane != WAITING) run->since = run->seen = now_ns(), runner_rouse(runner);
}

void run_set_lane(Run *run, Lane lane) {
    Runner *runner = run->container->runner;
    bool was_fast = run->lane == FAST;
    move(runner, run, lane);
    for (Run *next; runner->lanes[PARKED] && runner->lanes[SLOW] < runner->cores && (next = next_in_turn(runner));) {
        move(runner, next, SLOW);
        next->container->last_turn = queue_of(next)->last_turn = next->since;
        pthread_cond_signal(next->wake);
    }
    if (was_fast && !runner->searching) runner_offer(runner), runner_signal(runner);
}

// One wait, which may end early. The caller sets the next lane.
bool run_wait(Run *run, int64_t until) {
    if (!run_may_continue(run)) return false;
    if (run->lane != WAITING) run_set_lane(run, WAITING);
    condition_wait(run->wake, &run->container->runner->lock, MIN(until, run->deadline));
    return run_may_continue(run);
}

bool run_checkpoint(Run *run) {
    Runner *runner = run->container->runner;
    if (!run_may_continue(run)) return false;
    cpu_charge(run);
    bool going = true;
    pthread_mutex_lock(&runner->lock);
    // One debt only: a run that waited for the debts of those that come after it might never go on.
    for (int64_t until = cpu_ready_at(run->container); going && until > now_ns();) going = run_wait(run, until);
    run->seen = now_ns();
    bool needs_turn = run->lane == SLOW ? runner->lanes[PARKED] && run->seen - run->since >= TURN
                                        : run->lane != FAST && run->cpu >= FREE_CPU;
    if (going && needs_turn) run_set_lane(run, PARKED);
    while (run->lane == PARKED && (going = run_may_continue(run))) condition_wait(run->wake, &runner->lock, run->deadline);
    if (run->lane == WAITING || run->lane == PARKED) run_set_lane(run, FREE);
    pthread_mutex_unlock(&runner->lock);
    return going;
}

bool run_sleep(Run *run, int64_t until) {
    Runner *runner = run->container->runner;
    bool going = true;
    cpu_charge(run);
    pthread_mutex_lock(&runner->lock);
    while (going && now_ns() < until) going = run_wait(run, until);
    if (run->lane == WAITING) run_set_lane(run, FREE);
    pthread_mutex_unlock(&runner->lock);
    return going;
}

// Returns how many of the descriptors are ready, which is 0 if `until` came first.
int run_poll(Run *run, struct pollfd *fds, int count, int64_t until) {
    int ready = poll(fds, count, 0);
    if (ready > 0 || until <= now_ns()) return MAX(ready, 0);
    Runner *runner = run->container->runner;
    cpu_charge(run);
    pthread_mutex_lock(&runner->lock);
    if (run->wake_fd < 0) run->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (run->wake_fd < 0) run_stop(run, ERROR, "cannot wait for I/O: %m");
    run_set_lane(run, WAITING);
    pthread_mutex_unlock(&runner->lock);
    fds[count] = (struct pollfd){.fd = run->wake_fd, .events = POLLIN};
    for (int64_t now; ready <= 0 && run->outcome == OK && run_may_continue(run) && (now = now_ns()) < until;) {
        struct timespec left = to_timespec(MAX(MIN(until, run->deadline) - now, 0));
        ready = ppoll(fds, count + 1, &left, NULL);
        if (ready < 0 && errno != EINTR) run_stop(run, ERROR, "cannot wait for I/O: %m");
    }
    pthread_mutex_lock(&runner->lock);
    run_set_lane(run, FREE);
    pthread_mutex_unlock(&runner->lock);
    return run->outcome == OK && run_may_continue(run) ? MAX(ready, 0) : -1;
}

// Hands the request to the event loop, which frees it. Returns NULL if the run must end.
Response *run_ask(Run *run, Request *request) {
    Runner *runner = run->container->runner;
    pthread_mutex_lock(&runner->lock);
    run->asked = true;
    request->run = run;
    request->next = runner->requests;
    runner->requests = request;
    runner_signal(runner);
    while (!run->response && run_wait(run, NEVER)) {}
    Response *response = run->outcome == OK ? run->response : NULL;
    if (response) run->response = NULL;
    if (run->lane == WAITING) run_set_lane(run, FREE);
    pthread_mutex_unlock(&runner->lock);
    return response;
}
