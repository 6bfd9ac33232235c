#include "lib/base/signals.h"

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

static atomic_bool received, terminated;

static void note(int number) {
    static const char notice[] = "\nsaving after this step. A second Ctrl-C stops at once.\n";
    int error = errno;
    received = true;
    if (number == SIGTERM) terminated = true;
    if (number == SIGINT && write(STDERR_FILENO, notice, sizeof notice - 1) < 0) errno = error;
}

static void handle(int number, int flags) {
    struct sigaction action = {.sa_handler = note, .sa_flags = SA_RESTART | flags};
    sigemptyset(&action.sa_mask);
    sigaction(number, &action, NULL);
}

void signals_start(void) {
    handle(SIGUSR1, 0);
    signal(SIGXFSZ, SIG_IGN);  // a file size limit then fails the write, with a message
}

void signals_defer_termination(void) {
    handle(SIGTERM, 0);
    handle(SIGINT, (int)SA_RESETHAND);
    if (signal(SIGHUP, SIG_IGN) != SIG_IGN) handle(SIGHUP, 0);  // under nohup it stays ignored
    signal(SIGPIPE, SIG_IGN);  // Ctrl-C also ends a `| tee`, and the step's line comes before the save
}

bool signal_received(void) { return received; }
bool termination_received(void) { return terminated; }
