/* What the worker's counter calls, through ctypes. */
#include <signal.h>
#include <stdio.h>

#include "simulator.h"

static void (*observer)(bool is_sync, const char *name);
static __thread char operator[128];
static struct sigaction earlier;

void report(bool is_sync, const char *name)
{
    if (observer)
        observer(is_sync, name);
}

/* Code that touches the card's memory from the host faults. Python's handler then adds its stack. */
static void on_fault(int number)
{
    dprintf(2, "hwbench: the simulated GPU crashed, and its last operator was %s\n", operator);
    sigaction(SIGSEGV, &earlier, NULL);
}

void hwbench_observe(void (*function)(bool, const char *))
{
    if (!observer)
        sigaction(SIGSEGV, &(struct sigaction){.sa_handler = on_fault}, &earlier);
    observer = function;
}

void hwbench_note_operator(const char *name) { snprintf(operator, sizeof operator, "%s", name); }
