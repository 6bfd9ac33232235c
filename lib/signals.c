#include "lib/signals.h"

#include <signal.h>
#include <stddef.h>

static volatile sig_atomic_t received;

static void note(int number) { received = number; }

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
}

int signal_received(void) { return received; }
