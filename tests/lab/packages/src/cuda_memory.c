/* libcuda's memory, copies and kernels. No memory exists: a block only notes what was last written to it.
   The two kernels are known by their names, and do what their PTX is meant to do. */
#include "cuda.h"
#include <sys/mman.h>

enum { MOST_BLOCKS = 512, WORD = 4, MOST_THREADS = 1024, BAD_INDEX = 1000003 };

/* The first `words` words hold the pattern. In a block without one, only the first word can be written. */
typedef struct { Device *device; Address start; size_t size; unsigned words, seed, flip, first; int is_flawed; } Block;

static Block blocks[MOST_BLOCKS];
static int count;
static Address next_address = 0x7f0000000000; /* An address that is cut to 32 bits is in no block. */
static const char *const kernels[] = {"fill", "verify"};
static const unsigned leftover = 0xdeadbeef; /* New memory is not cleared. */

static Block *block_at(Device *device, Address address, size_t size) {
    for (Block *block = blocks; block < blocks + count; block++)
        if (block->device == device && address >= block->start && address + size <= block->start + block->size)
            return block;
    return NULL;
}

static unsigned word_of(Block *block, unsigned index) {
    if (index >= block->words) return index ? leftover : block->first;
    unsigned x = index * 0x9E3779B1 + block->seed;
    x = (x ^ x >> 15) * 0x85EBCA6B;
    return x ^ (x & 0x7FF) * ((x >> 21) + 1) ^ block->flip ^ (block->is_flawed && index == BAD_INDEX);
}

int cuMemGetInfo_v2(size_t *available, size_t *total) {
    NEEDS_CONTEXT;
    *available = current->total - current->used, *total = current->total;
    return SUCCESS;
}

int cuMemAlloc_v2(Address *out, size_t size) {
    NEEDS_CONTEXT;
    size_t page = 2 << 20, taken = (size + page - 1) / page * page;
    if (!size) return INVALID_VALUE;
    if (count == MOST_BLOCKS || taken > current->total - current->used) return OUT_OF_MEMORY;
    blocks[count++] = (Block){current, *out = next_address, size, .first = leftover};
    current->used += taken, next_address += taken;
    return SUCCESS;
}

int cuMemAllocHost_v2(void **out, size_t size) {
    NEEDS_CONTEXT;
    *out = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return *out == MAP_FAILED ? OUT_OF_MEMORY : SUCCESS;
}

int cuMemsetD32_v2(Address address, unsigned value, size_t words) {
    NEEDS_CONTEXT;
    Block *block = block_at(current, address, words * WORD);
    if (!block || address != block->start || words != 1) return INVALID_VALUE;
    block->words = 0, block->first = value;
    return SUCCESS;
}

int cuMemcpyDtoH_v2(unsigned *out, Address address, size_t size) {
    NEEDS_CONTEXT;
    Block *block = block_at(current, address, size);
    if (!block) return INVALID_VALUE;
    for (size_t i = 0; i < size / WORD; i++) out[i] = word_of(block, (address - block->start) / WORD + i);
    return SUCCESS;
}

static double host_speed(Device *device) { return device->major_cc >= 9 ? 55e9 : device->major_cc == 8 ? 25e9 : 12e9; }

int cuMemcpyHtoDAsync_v2(Address target, const void *source, size_t size, void *stream) {
    NEEDS_CONTEXT;
    if (!block_at(current, target, size) || !source) return INVALID_VALUE;
    int is_slow = suffers(current, FAULTS "pcie-narrow") || suffers(current, FAULTS "slow-copy");
    current->queued += size / host_speed(current) * (is_slow ? 2 : 1);
    return SUCCESS;
}

/* Without peer access the copy succeeds too, through the host. */
int cuMemcpyPeer(Address target, Device *to, Address source, Device *from, size_t size) {
    NEEDS_CONTEXT;
    if (!block_at(to, target, size) || !block_at(from, source, size)) return INVALID_VALUE;
    int is_direct = from->peers & 1u << to->minor % 32;
    int is_slow = suffers(from, FAULTS "slow-copy") || suffers(to, FAULTS "slow-copy");
    double speed = !is_direct ? host_speed(from) / 2 : from->major_cc >= 9 ? 370e9 : 270e9;
    from->queued += size / speed * (is_slow ? 2 : 1);
    return SUCCESS;
}

int cuModuleLoadData(char **out, const char *image) {
    NEEDS_CONTEXT;
    if (!strstr(image, "\n.version ") || !strstr(image, "\n.target sm_")) return INVALID_PTX;
    *out = strdup(image);
    return SUCCESS;
}

int cuModuleGetFunction(const char **out, const char *module, const char *name) {
    char entry[80];
    NEEDS_CONTEXT;
    snprintf(entry, sizeof entry, ".entry %s(", name);
    for (int i = 0; i < 2; i++)
        if (!strcmp(name, kernels[i]) && strstr(module, entry)) return *out = kernels[i], SUCCESS;
    return NOT_FOUND;
}

/* Each parameter is given by its address. A bad pointer does not fail the launch, but the next call. */
int cuLaunchKernel(const char *kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared, void *stream, void **parameters, void **extra) {
    NEEDS_CONTEXT;
    if (kernel != kernels[0] && kernel != kernels[1]) return INVALID_HANDLE;
    if (!grid_x || !block_x || block_x > MOST_THREADS || grid_y != 1 || grid_z != 1 || block_y != 1 || block_z != 1 ||
        !parameters || extra)
        return INVALID_VALUE;
    int is_fill = kernel == kernels[0];
    unsigned words = *(unsigned *)parameters[1], seed = *(unsigned *)parameters[2], flip = *(unsigned *)parameters[3];
    Block *block = block_at(current, *(Address *)parameters[0], (size_t)words * WORD);
    Block *tally = is_fill ? NULL : block_at(current, *(Address *)parameters[4], WORD);
    if (!block || (!is_fill && !tally)) {
        sticky = ILLEGAL_ADDRESS;
    } else if (is_fill) {
        block->words = words, block->seed = seed, block->flip = flip;
        block->is_flawed = words > BAD_INDEX && suffers(current, FAULTS "miscompute");
    } else if (block->words == words && block->seed == seed && block->flip == flip) {
        tally->first += words - block->is_flawed;
    }
    return SUCCESS;
}
