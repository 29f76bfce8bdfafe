/* MIG's profiles as an H200 reports them, scaled to the board at hand. */
typedef struct { unsigned id, p2p, slices, instances, sms, copy, decoders, encoders, jpeg, ofa;
                 unsigned long long mib; } Profile;
typedef struct { unsigned start, size; } Placement;

enum { PROFILES = 17, H200_MIB = 143771 };
/* By NVML's enumeration. `size` is in eighths of the memory, and `starts` has a bit for each placement. */
static const struct { Profile profile; unsigned size, starts; const char *suffix; } profiles[PROFILES] = {
    [0] = {{19, 0, 1, 7, 16, 1, 1, 0, 1, 0, 16384}, 1, 0x7f, ""},
    [1] = {{14, 0, 2, 3, 32, 2, 2, 0, 2, 0, 33280}, 2, 0x15, ""},
    [2] = {{9, 0, 3, 2, 60, 3, 3, 0, 3, 0, 71424}, 4, 0x11, ""},
    [3] = {{5, 0, 4, 1, 64, 4, 4, 0, 4, 0, 71424}, 4, 0x01, ""},
    [4] = {{0, 0, 7, 1, 132, 8, 7, 0, 7, 1, 143360}, 8, 0x01, ""},
    [7] = {{20, 0, 1, 1, 16, 1, 1, 0, 1, 1, 16384}, 1, 0x7f, "+me"},
    [9] = {{15, 0, 1, 4, 26, 1, 1, 0, 1, 0, 33280}, 2, 0x55, ""},
};
/* The slices of each compute instance profile, whose id is its place here. */
static const unsigned compute_slices[] = {1, 2, 3, 4, 7};
enum { COMPUTE_PROFILES = 8, SUPPORTED_COMPUTE_PROFILES = 5 };

static inline int ampere(Gpu *gpu) { return gpu->major_cc == 8; }

static inline Profile scaled(Gpu *gpu, unsigned kind) {
    Profile profile = profiles[kind].profile;
    profile.mib = profile.mib * gpu->mib / H200_MIB / 128 * 128;
    if (ampere(gpu)) profile.sms = 14 * profile.slices;
    return profile;
}

/* Such as 3g.40gb, or 1c.3g.40gb for a compute instance that has only some of the slices. */
static inline char *profile_name(Gpu *gpu, unsigned kind, unsigned slices, char name[32]) {
    unsigned all = profiles[kind].profile.slices, gib = (gpu->mib + 1023) / 1024;
    int length = slices < all ? snprintf(name, 32, "%uc.", slices) : 0;
    snprintf(name + length, 32 - length, "%ug.%ugb%s", all, (gib * profiles[kind].size + 4) / 8, profiles[kind].suffix);
    return name;
}
