/* nvidia-smi: the list that -L prints, and without arguments the driver's version above it. */
#include "driver.h"

int nvmlInit_v2(void), nvmlDeviceGetCount_v2(unsigned *), nvmlDeviceGetHandleByIndex_v2(unsigned, void **);
int nvmlDeviceGetName(void *, char *, unsigned), nvmlDeviceGetUUID(void *, char *, unsigned);
int nvmlDeviceGetMigDeviceHandleByIndex(void *, unsigned, void **);
const char *nvmlErrorString(int);

static void list_mig_devices(void *gpu) {
    char name[96], uuid[96];
    void *device;
    for (unsigned i = 0; !nvmlDeviceGetMigDeviceHandleByIndex(gpu, i, &device); i++) {
        nvmlDeviceGetName(device, name, sizeof name);
        nvmlDeviceGetUUID(device, uuid, sizeof uuid);
        printf("  MIG %-11s Device %2u: (UUID: %s)\n", strrchr(name, ' ') + 1, i, uuid);
    }
}

int main(int argc, char **argv) {
    char name[96], uuid[96], command[64];
    unsigned count;
    void *gpu;
    log_call("nvidia-smi%s%s", argc > 1 ? " " : "", argc > 1 ? argv[1] : "");

    if (argc > 2 || (argc == 2 && strcmp(argv[1], "-L") && strcmp(argv[1], "--list-gpus"))) {
        puts("The lab's nvidia-smi takes only -L.");
        return 2;
    }
    int code = nvmlInit_v2();
    if (code == 9) puts("NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.");
    else if (code) printf("Failed to initialize NVML: %s\n", nvmlErrorString(code));
    if (code) return code > 255 ? 255 : code;

    nvmlDeviceGetCount_v2(&count);
    if (!count) {
        puts("No devices were found");
        return 6;
    }
    if (argc == 1) puts("NVIDIA-SMI " VERSION "    Driver Version: " VERSION);
    for (unsigned i = 0; i < count; i++) {
        nvmlDeviceGetHandleByIndex_v2(i, &gpu);
        nvmlDeviceGetName(gpu, name, sizeof name);
        nvmlDeviceGetUUID(gpu, uuid, sizeof uuid);
        /* On a host, the real one makes the nodes that are missing. */
        snprintf(command, sizeof command, "nvidia-modprobe -c 255 -c %u 2>/dev/null", i);
        if (exists("/etc/lab") && !geteuid()) (void)!system(command);
        printf("GPU %u: %s (UUID: %s)\n", i, name, uuid);
        list_mig_devices(gpu);
    }
}
