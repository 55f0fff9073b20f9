/* Compiles the tests' kernels with NVRTC, which has no standard headers. The arguments are its options. */
#include <nvrtc.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, const char *const argv[]) {
    nvrtcProgram program;
    size_t len;
    if (nvrtcCreateProgram(&program, "#include <gpu_kernels.cu>", "kernels", 0, NULL, NULL)) return 1;
    nvrtcResult result = nvrtcCompileProgram(program, argc - 1, argv + 1);
    if (nvrtcGetProgramLogSize(program, &len)) return 1;
    char *log = malloc(len);
    if (!log || nvrtcGetProgramLog(program, log)) return 1;
    fputs(log, stderr);
    return result != NVRTC_SUCCESS || log[0] != '\0';
}
