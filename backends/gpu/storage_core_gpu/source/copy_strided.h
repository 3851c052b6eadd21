// Copies words of the type Word between two strided views. Neighbouring threads write neighbouring
// words, and each has all of its loads in flight before its first store.

typedef struct {
    Offsets first;
    u32 count, ndim;
    Axis axes[AXES];
} Plan;

KERNEL copy_strided(GLOBAL u8 *target, GLOBAL const u8 *source, const Plan plan) {
    const u32 first = GROUP * (GROUP_SIZE * WORDS_PER_THREAD) + THREAD;
    Word words[WORDS_PER_THREAD];
    i64 places[WORDS_PER_THREAD];
    UNROLLED for (u32 i = 0; i < WORDS_PER_THREAD; i++) {
        u32 index = first + i * GROUP_SIZE;
        if (index >= plan.count) continue;
        Offsets at = plan.first;
        LOCATE(at, index, plan)
        words[i] = READ(Word, source + at.source);
        places[i] = at.target;
    }
    UNROLLED for (u32 i = 0; i < WORDS_PER_THREAD; i++) {
        if (first + i * GROUP_SIZE < plan.count) WRITE(Word, target + places[i]) = words[i];
    }
}
