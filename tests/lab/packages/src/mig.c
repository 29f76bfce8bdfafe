/* NVML's MIG mode, GPU instances and compute instances. */
#include "mig.h"
#include <sys/mman.h>

#define PENDING "/var/lib/lab/mig/pending/"
#define CAPABILITIES "/run/lab/proc/driver/nvidia/capabilities/"

/* A Profile inside it would be aligned differently. */
typedef struct { unsigned version, counts[10]; unsigned long long mib; char name[96]; } ProfileV;
typedef struct { unsigned id, slices, instances, sms, copy, decoders, encoders, jpeg, ofa; } ComputeProfile;
typedef struct { Gpu *gpu; unsigned id, profile; Placement placement; } InstanceInfo;
typedef struct { Gpu *gpu; Instance *instance; unsigned id, profile; Placement placement; } ComputeInfo;

Board *boards;

/* Mapped at one address for good, since NVIDIA's programs keep handles from one session to the next. */
void mig_attach(void) {
    int file = open(DRIVER "mig", O_RDWR | O_CLOEXEC), access = PROT_READ | PROT_WRITE;
    if (file < 0) file = open(DRIVER "mig", O_RDONLY | O_CLOEXEC), access = PROT_READ;
    boards = mmap(boards, BOARDS * sizeof *boards, access, MAP_SHARED | (boards ? MAP_FIXED : 0), file, 0);
    close(file);
}

static void mark(const char *directory, Gpu *gpu, int on) {
    char path[64];
    snprintf(path, sizeof path, "%s%u", directory, gpu->domain);
    if (on) close(creat(path, 0644));
    else unlink(path);
}

static void show_capability(Gpu *gpu, unsigned instance, int compute, int present) {
    char directory[128], path[160];
    int length = snprintf(directory, sizeof directory, CAPABILITIES "gpu%u/mig/gi%u", gpu->minor, instance);
    if (compute >= 0) snprintf(directory + length, sizeof directory - length, "/ci%d", compute);
    snprintf(path, sizeof path, "%s/access", directory);
    if (!present) {
        unlink(path), rmdir(directory);
        return;
    }
    mkdir(directory, 0755);
    int file = creat(path, 0444);
    dprintf(file, "DeviceFileMinor: %u\nDeviceFileMode: 292\nDeviceFileModify: 1\n", cap_minor(gpu, instance, compute));
    close(file);
}

int nvmlDeviceGetMigMode(Gpu *gpu, unsigned *current, unsigned *pending) {
    NEEDS_MIG;
    *current = marked(MIG_MODE, gpu->domain);
    *pending = ampere(gpu) && !in_pod() ? marked(PENDING, gpu->domain) : *current;
    return OK;
}

int nvmlDeviceSetMigMode(Gpu *gpu, unsigned mode, int *activation) {
    NEEDS_MIG;
    NEEDS_ROOT;
    if (mode > 1) return INVALID_ARGUMENT;
    int changes = mode != marked(MIG_MODE, gpu->domain), busy = has_process(gpu);
    for (int id = 0; id < GPU_INSTANCES; id++) busy |= boards[gpu->domain][id].live;
    if (changes && busy) return *activation = IN_USE;
    mark(ampere(gpu) ? PENDING : MIG_MODE, gpu, mode);
    *activation = changes && ampere(gpu) ? RESET_REQUIRED : OK;
    log_call("mig mode %u %u", gpu->minor, mode);
    return OK;
}

#define NEEDS_PROFILES NEEDS_MIG; if (ampere(gpu) && !marked(MIG_MODE, gpu->domain)) return NOT_SUPPORTED
#define NEEDS_KIND NEEDS_PROFILES; int kind = kind_of(id); if (kind < 0) return INVALID_ARGUMENT

static int kind_of(unsigned id) {
    for (int kind = 0; kind < PROFILES; kind++)
        if (profiles[kind].size && profiles[kind].profile.id == id) return kind;
    return -1;
}

int nvmlDeviceGetGpuInstanceProfileInfo(Gpu *gpu, unsigned kind, Profile *out) {
    if (kind >= PROFILES) return INVALID_ARGUMENT;
    NEEDS_PROFILES;
    if (!profiles[kind].size) return NOT_SUPPORTED;
    *out = scaled(gpu, kind);
    return OK;
}

int nvmlDeviceGetGpuInstanceProfileInfoV(Gpu *gpu, unsigned kind, ProfileV *out) {
    char name[32];
    Profile profile;
    int code = nvmlDeviceGetGpuInstanceProfileInfo(gpu, kind, &profile);
    if (code) return code;
    memcpy(out->counts, &profile, sizeof out->counts);
    out->mib = profile.mib;
    sprintf(out->name, "MIG %s", profile_name(gpu, kind, profile.slices, name));
    return OK;
}

int nvmlDeviceGetGpuInstancePossiblePlacements_v2(Gpu *gpu, unsigned id, Placement *out, unsigned *found) {
    NEEDS_KIND;
    *found = 0;
    for (unsigned start = 0; start < 8; start++) {
        if (!(profiles[kind].starts >> start & 1)) continue;
        if (out) out[*found] = (Placement){start, profiles[kind].size};
        ++*found;
    }
    return OK;
}

int nvmlDeviceGetGpuInstances(Gpu *gpu, unsigned id, Instance **out, unsigned *found) {
    NEEDS_KIND;
    *found = 0;
    for (Instance *each = boards[gpu->domain]; each < boards[gpu->domain] + GPU_INSTANCES; each++)
        if (each->live && each->kind == kind) out[(*found)++] = each;
    return OK;
}

int nvmlDeviceGetGpuInstanceById(Gpu *gpu, unsigned id, Instance **out) {
    NEEDS_MIG;
    if (id >= GPU_INSTANCES || !boards[gpu->domain][id].live) return NOT_FOUND;
    *out = &boards[gpu->domain][id];
    return OK;
}

int nvmlGpuInstanceGetInfo(Instance *instance, InstanceInfo *out) {
    NEEDS_INSTANCE;
    Placement placement = {instance->start, profiles[instance->kind].size};
    *out = (InstanceInfo){gpu, instance->id, profiles[instance->kind].profile.id, placement};
    return OK;
}

int nvmlDeviceCreateGpuInstanceWithPlacement(Gpu *gpu, unsigned id, Placement *placement, Instance **out) {
    char name[32];
    NEEDS_KIND;
    NEEDS_ROOT;
    if (!marked(MIG_MODE, gpu->domain)) return NOT_SUPPORTED;
    unsigned start = placement->start, size = placement->size, alike = 0;
    if (start > 7 || !(profiles[kind].starts >> start & 1) || size != profiles[kind].size) return INVALID_ARGUMENT;
    for (Instance *each = boards[gpu->domain]; each < boards[gpu->domain] + GPU_INSTANCES; each++) {
        if (!each->live) continue;
        if (each->start < start + size && start < each->start + profiles[each->kind].size) return NO_RESOURCES;
        alike += each->kind == kind;
    }
    if (alike >= profiles[kind].profile.instances || exists(FAULTS "mig-create")) return NO_RESOURCES;
    /* Ids number a binary tree over the memory: 0 is all of it, 1 and 2 its halves, and so on. */
    unsigned number = (8 + start) / size - 1;
    *(*out = &boards[gpu->domain][number]) = (Instance){1, gpu->domain, number, kind, start};
    show_capability(gpu, number, -1, 1);
    log_call("mig create %u %s", gpu->minor, profile_name(gpu, kind, 7, name));
    delay(DELAYS "mig");
    return OK;
}

static unsigned slices_taken(Instance *instance) {
    unsigned slices = 0;
    for (Compute *each = instance->computes; each < instance->computes + COMPUTE_INSTANCES; each++)
        if (each->live) slices += compute_slices[each->profile];
    return slices;
}

int nvmlGpuInstanceDestroy(Instance *instance) {
    NEEDS_INSTANCE;
    NEEDS_ROOT;
    if (slices_taken(instance) || has_process(gpu)) return IN_USE;
    instance->live = 0;
    show_capability(gpu, instance->id, -1, 0);
    log_call("mig destroy %u", gpu->minor);
    delay(DELAYS "mig");
    return OK;
}

int nvmlGpuInstanceGetComputeInstanceProfileInfo(Instance *instance, unsigned id, unsigned engine, ComputeProfile *out) {
    NEEDS_INSTANCE;
    Profile whole = scaled(gpu, instance->kind);
    if (id >= COMPUTE_PROFILES || engine) return INVALID_ARGUMENT;
    if (id >= SUPPORTED_COMPUTE_PROFILES || compute_slices[id] > whole.slices) return NOT_SUPPORTED;
    unsigned slices = compute_slices[id];
    *out = (ComputeProfile){id, slices, whole.slices / slices, whole.sms * slices / whole.slices,
                            whole.copy, whole.decoders, whole.encoders, whole.jpeg, whole.ofa};
    return OK;
}

typedef struct { unsigned version; ComputeProfile profile; char name[96]; } ComputeProfileV;

int nvmlGpuInstanceGetComputeInstanceProfileInfoV(Instance *instance, unsigned id, unsigned engine, ComputeProfileV *out) {
    char name[32];
    NEEDS_INSTANCE;
    int code = nvmlGpuInstanceGetComputeInstanceProfileInfo(instance, id, engine, &out->profile);
    if (!code) sprintf(out->name, "MIG %s", profile_name(gpu, instance->kind, out->profile.slices, name));
    return code;
}

int nvmlGpuInstanceCreateComputeInstance(Instance *instance, unsigned id, Compute **out) {
    ComputeProfile profile;
    NEEDS_INSTANCE;
    NEEDS_ROOT;
    int code = nvmlGpuInstanceGetComputeInstanceProfileInfo(instance, id, 0, &profile), number = 0;
    if (code) return code;
    if (slices_taken(instance) + profile.slices > profiles[instance->kind].profile.slices) return NO_RESOURCES;
    while (instance->computes[number].live) number++;
    *(*out = instance->computes + number) = (Compute){1, gpu->domain, instance->id, number, id};
    show_capability(gpu, instance->id, number, 1);
    return OK;
}

int nvmlGpuInstanceGetComputeInstances(Instance *instance, unsigned id, Compute **out, unsigned *found) {
    NEEDS_INSTANCE;
    *found = 0;
    for (Compute *each = instance->computes; each < instance->computes + COMPUTE_INSTANCES; each++)
        if (each->live && each->profile == id) out[(*found)++] = each;
    return OK;
}

int nvmlGpuInstanceGetComputeInstanceById(Instance *instance, unsigned id, Compute **out) {
    NEEDS_INSTANCE;
    if (id >= COMPUTE_INSTANCES || !instance->computes[id].live) return NOT_FOUND;
    *out = instance->computes + id;
    return OK;
}

int nvmlComputeInstanceGetInfo_v2(Compute *compute, ComputeInfo *out) {
    NEEDS_COMPUTE;
    Placement placement = {compute->id, compute_slices[compute->profile]};
    *out = (ComputeInfo){gpu, instance, compute->id, compute->profile, placement};
    return OK;
}

int nvmlComputeInstanceDestroy(Compute *compute) {
    NEEDS_COMPUTE;
    NEEDS_ROOT;
    if (has_process(gpu)) return IN_USE;
    compute->live = 0;
    show_capability(gpu, instance->id, compute->id, 0);
    return OK;
}
