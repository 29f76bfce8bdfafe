/* What NVML tells of a GPU's health. The lab's faults all fall on GPU 0. */
#include "mig.h"

enum { UNCORRECTED = 1, UNSIGNED_INT = 1, RECOVERY_ACTION = 230 };

typedef struct { unsigned id, scope; long long timestamp, latency; unsigned type; int code;
                 unsigned long long value; } Field;

/* The fault's value, which is 1 if it was given none, or 0 if this GPU does not have it. */
static unsigned long long reading(Gpu *gpu, const char *fault) {
    char value[64];
    if (!suffers(gpu, fault)) return 0;
    return *word(fault, value) ? strtoull(value, NULL, 10) : 1;
}

int nvmlDeviceGetRemappedRows(Gpu *gpu, unsigned *corrected, unsigned *uncorrected, unsigned *pending,
                              unsigned *failed) {
    NEEDS_GPU;
    if (gpu->major_cc < 8) return NOT_SUPPORTED;
    for (int id = 0; id < GPU_INSTANCES; id++)
        if (boards[gpu->domain][id].live) return NOT_SUPPORTED;
    *pending = suffers(gpu, FAULTS "remap-pending");
    *failed = suffers(gpu, FAULTS "remap-failed");
    *corrected = 0, *uncorrected = *pending + *failed;
    return OK;
}

int nvmlDeviceGetRetiredPagesPendingStatus(Gpu *gpu, unsigned *out) {
    NEEDS_GPU;
    if (gpu->major_cc >= 8) return NOT_SUPPORTED;
    *out = suffers(gpu, FAULTS "retired-pages");
    return OK;
}

/* The aggregate count includes the volatile one, so the two are the same here. */
int nvmlDeviceGetTotalEccErrors(Gpu *gpu, unsigned kind, unsigned counter, unsigned long long *out) {
    NEEDS_GPU;
    if (kind > 1 || counter > 1) return INVALID_ARGUMENT;
    *out = kind == UNCORRECTED ? reading(gpu, FAULTS "ecc") : 0;
    return OK;
}

int nvmlDeviceValidateInforom(Gpu *gpu) { NEEDS_GPU; return suffers(gpu, FAULTS "inforom") ? CORRUPTED_INFOROM : OK; }

/* The call succeeds even if no field does: each has a code of its own. */
int nvmlDeviceGetFieldValues(Gpu *gpu, int size, Field *fields) {
    NEEDS_GPU;
    for (Field *field = fields; field < fields + size; field++) {
        int known = field->id == RECOVERY_ACTION;
        *field = (Field){field->id, field->scope, time(NULL) * 1000000LL, 0, UNSIGNED_INT,
                         known ? OK : NOT_SUPPORTED, known ? reading(gpu, FAULTS "recovery-action") : 0};
    }
    return OK;
}
