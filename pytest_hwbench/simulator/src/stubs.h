/* What the functions that stubs.py writes need.
 *
 * A call that is not simulated says so and fails. 801 is the runtime's and the driver's "not
 * supported", and an error in each of the other libraries.
 */
#include <stdbool.h>
#include <stdio.h>

int launch_stub(const char *name);
void report(bool is_sync, const char *name);

#define UNSUPPORTED(function) \
    int function(void) \
    { \
        fputs("hwbench: the simulated GPU does not support " #function "\n", stderr); \
        report(false, "unsupported " #function); \
        return 801; \
    }
