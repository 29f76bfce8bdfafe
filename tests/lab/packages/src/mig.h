/* MIG's state, which every process maps from one file that goes with the module. Handles point into it. */
#include "gpu.h"
#include "profiles.h"

enum { GPU_INSTANCES = 15, COMPUTE_INSTANCES = 8, MIG_DEVICES = 7 };

typedef struct { unsigned char live, domain, instance, id, profile; } Compute;
typedef struct { unsigned char live, domain, id, kind, start; Compute computes[COMPUTE_INSTANCES]; } Instance;
typedef Instance Board[GPU_INSTANCES];

#define NEEDS_MIG NEEDS_GPU; if (!capable(gpu)) return NOT_SUPPORTED
#define NEEDS_ROOT if (geteuid() || in_pod()) return NO_PERMISSION
#define NEEDS_INSTANCE NEEDS_INIT; if (!is_state(instance) || !instance->live) return INVALID_ARGUMENT; \
    Gpu *gpu = gpu_at(instance->domain); NEEDS_BUS
#define NEEDS_COMPUTE NEEDS_INIT; if (!is_state(compute) || !compute->live) return INVALID_ARGUMENT; \
    Gpu *gpu = gpu_at(compute->domain); NEEDS_BUS; \
    __attribute__((unused)) Instance *instance = &boards[compute->domain][compute->instance]

/* Indexed by PCI domain, which starts at 1. */
enum { BOARDS = MOST_GPUS + 1 };
__attribute__((visibility("hidden"))) extern Board *boards;

static inline int is_state(void *handle) { return handle >= (void *)boards && handle < (void *)(boards + BOARDS); }
static inline int capable(Gpu *gpu) { return gpu->major_cc > 8 || (ampere(gpu) && !gpu->minor_cc); }

static inline Gpu *gpu_at(unsigned domain) {
    for (unsigned i = 0; i < count; i++)
        if (gpus[i].domain == domain) return gpus + i;
    return NULL;
}

/* As mig-minors numbers them. A `compute` of -1 stands for the GPU instance itself. */
static inline unsigned cap_minor(Gpu *gpu, unsigned instance, int compute) {
    return 3 + (gpu->minor * GPU_INSTANCES + instance) * (1 + COMPUTE_INSTANCES) + 1 + compute;
}
