// Repeats a pattern, with one 16-byte store for each thread.

typedef struct {
    i64 offset, unused;  // `offset` is that of an aligned word, and may lie before the range.
    u32 start, stop;     // The range, in bytes from there.
    u32 x, y, z, w;      // What every aligned word must hold.
} Plan;

KERNEL fill(GLOBAL u8 *target, const Plan plan) {
    const u32 first = (GROUP * GROUP_SIZE + THREAD) * 16;
    if (first >= plan.start && first + 16 <= plan.stop) {
        u128 word;
        word.x = plan.x, word.y = plan.y, word.z = plan.z, word.w = plan.w;
        WRITE(u128, target + (plan.offset + first)) = word;
    } else if (first < plan.stop) {
        for (u32 byte = 0; byte < 16; byte++) {
            const u32 part = byte < 4 ? plan.x : byte < 8 ? plan.y : byte < 12 ? plan.z : plan.w;
            if (first + byte >= plan.start && first + byte < plan.stop)
                WRITE(u8, target + (plan.offset + first + byte)) = (u8)(part >> byte % 4 * 8);
        }
    }
}
