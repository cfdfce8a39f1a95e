/* NVRTC, with which torch compiles such kernels as erfinv's on first use.
 *
 * The real one takes seconds a kernel, and refuses a card that is older than its toolkit. This is a
 * library of its own, since torch opens it by name.
 */
#include <cuda.h>
#include <nvrtc.h>
#include <string.h>

static const char code[] = "simulated";

nvrtcResult nvrtcVersion(int *major, int *minor)
{
    *major = CUDA_VERSION / 1000;
    *minor = CUDA_VERSION % 1000 / 10;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram *program, const char *source, const char *name,
                               int count, const char *const *headers, const char *const *names)
{
    *program = (nvrtcProgram)code;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char *const *options)
{
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetLoweredName(nvrtcProgram program, const char *name, const char **lowered)
{
    *lowered = name;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcAddNameExpression(nvrtcProgram program, const char *name) { return NVRTC_SUCCESS; }
nvrtcResult nvrtcDestroyProgram(nvrtcProgram *program) { return NVRTC_SUCCESS; }
const char *nvrtcGetErrorString(nvrtcResult result) { return "an error on the simulated GPU"; }

#define OUTPUT(kind) \
    nvrtcResult nvrtcGet##kind##Size(nvrtcProgram program, size_t *size) \
    { \
        *size = sizeof code; \
        return NVRTC_SUCCESS; \
    } \
    nvrtcResult nvrtcGet##kind(nvrtcProgram program, char *text) \
    { \
        strcpy(text, code); \
        return NVRTC_SUCCESS; \
    }

OUTPUT(CUBIN)
OUTPUT(PTX)
OUTPUT(ProgramLog)
