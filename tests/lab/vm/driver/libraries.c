/* libnvidia-ml.so.1 and libcuda.so.1, as far as the agent calls them. They answer from the kernel's state. */
#include <fcntl.h>
#include <glob.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { OK, INVALID_ARGUMENT = 2, NOT_LOADED = 9, CUDA_NO_DEVICE = 100, UNKNOWN = 999 };
typedef struct { char legacy[16]; unsigned domain, bus, device, id, subsystem; char bus_id[32]; } PciInfo;

static glob_t bound; /* A GPU's handle points into this list. */

/* A node opens only if its major is that of a loaded module. */
static int opens(const char *node) { return close(open(node, O_RDWR | O_CLOEXEC)) == 0; }

static const char *address(char **gpu) { return strrchr(*gpu, '/') + 1; }

static const char *persistence_file(char **gpu) {
    static char path[64];
    snprintf(path, sizeof path, "/run/persistent-%s", address(gpu));
    return path;
}

static int discover(void) {
    return opens("/dev/nvidiactl") && glob("/sys/bus/pci/drivers/nvidia/*:*", 0, NULL, &bound) == 0;
}

int cuInit(unsigned flags) { return !discover() ? CUDA_NO_DEVICE : opens("/dev/nvidia-uvm") ? OK : UNKNOWN; }

int nvmlInitWithFlags(unsigned flags) { return discover() ? OK : NOT_LOADED; }
int nvmlShutdown(void) { return OK; }
int nvmlDeviceGetCount_v2(unsigned *out) { *out = bound.gl_pathc; return OK; }
int nvmlDeviceGetMinorNumber(char **gpu, unsigned *out) { *out = gpu - bound.gl_pathv; return OK; }
int nvmlDeviceGetPersistenceMode(char **gpu, int *out) { *out = !access(persistence_file(gpu), F_OK); return OK; }

int cuGetErrorName(int code, const char **out) {
    *out = code == CUDA_NO_DEVICE ? "CUDA_ERROR_NO_DEVICE" : "CUDA_ERROR_UNKNOWN";
    return OK;
}

int nvmlSystemGetDriverVersion(char *out, unsigned size) {
    FILE *file = fopen("/sys/module/nvidia/version", "re");
    if (!file) return NOT_LOADED;
    if (fgets(out, size, file)) out[strcspn(out, "\n")] = 0;
    fclose(file);
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, char ***out) {
    if (index >= bound.gl_pathc) return INVALID_ARGUMENT;
    *out = bound.gl_pathv + index;
    return OK;
}

int nvmlDeviceSetPersistenceMode(char **gpu, int on) {
    if (on) close(creat(persistence_file(gpu), 0644));
    else unlink(persistence_file(gpu));
    return OK;
}

int nvmlDeviceGetUUID(char **gpu, char *out, unsigned size) {
    snprintf(out, size, "GPU-1ab00000-0000-4000-8000-%012x", (unsigned)(gpu - bound.gl_pathv));
    return OK;
}

int nvmlDeviceGetName(char **gpu, char *out, unsigned size) {
    (void)gpu;
    snprintf(out, size, "NVIDIA H100 80GB HBM3");
    return OK;
}

int nvmlDeviceGetCudaComputeCapability(char **gpu, int *major, int *minor) {
    (void)gpu;
    *major = 9, *minor = 0;
    return OK;
}

int nvmlDeviceGetPciInfo_v3(char **gpu, PciInfo *out) {
    *out = (PciInfo){0};
    snprintf(out->bus_id, sizeof out->bus_id, "0000%s", address(gpu));
    return OK;
}
