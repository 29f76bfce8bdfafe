/* NVML's events. `lab xid` appends "DOMAIN XID" to a queue, which each set reads at its own pace. */
#include "gpu.h"

#define QUEUE DRIVER "events"
enum { XID = 0x8, SUPPORTED = 0xb, POLL_MILLISECONDS = 50 };

typedef struct { Gpu *gpu; unsigned long long type, data; unsigned instance, compute; } Event;
/* Offsets into the queue. A GPU's events count from where it was registered. */
typedef struct { long next; struct { int on; long since; } watched[MOST_GPUS]; } Set;

static long queued(void) {
    struct stat queue;
    return stat(QUEUE, &queue) ? 0 : queue.st_size;
}

int nvmlDeviceGetSupportedEventTypes(Gpu *gpu, unsigned long long *out) { NEEDS_GPU; *out = SUPPORTED; return OK; }
int nvmlEventSetCreate(Set **out) { NEEDS_INIT; *out = calloc(1, sizeof **out); return OK; }
int nvmlEventSetFree(Set *set) { NEEDS_INIT; free(set); return OK; }

int nvmlDeviceRegisterEvents(Gpu *gpu, unsigned long long types, Set *set) {
    NEEDS_GPU;
    if (!set) return INVALID_ARGUMENT;
    if (types & ~SUPPORTED) return NOT_SUPPORTED;
    if (types & XID && !set->watched[gpu - gpus].on++) set->watched[gpu - gpus].since = queued();
    called("nvmlDeviceRegisterEvents");
    return OK;
}

static int take(Set *set, Event *out) {
    FILE *queue = fopen(QUEUE, "re");
    char line[64];
    unsigned domain, xid, found = 0;
    if (!queue) return 0;
    fseek(queue, set->next, SEEK_SET);
    while (!found && fgets(line, sizeof line, queue) && strchr(line, '\n')) {
        set->next = ftell(queue);
        if (sscanf(line, "%u %u", &domain, &xid) != 2) continue;
        for (unsigned i = 0; i < count; i++)
            if (gpus[i].domain == domain && set->watched[i].on && set->next > set->watched[i].since)
                *out = (Event){gpus + i, XID, xid, -1, -1}, found = 1;
    }
    fclose(queue);
    return found;
}

int nvmlEventSetWait_v2(Set *set, Event *out, unsigned milliseconds) {
    NEEDS_INIT;
    if (!set || !out) return INVALID_ARGUMENT;
    while (!take(set, out)) {
        unsigned pause = milliseconds < POLL_MILLISECONDS ? milliseconds : POLL_MILLISECONDS;
        if (!pause) return TIMEOUT;
        usleep(1000 * pause);
        milliseconds -= pause;
    }
    return OK;
}
