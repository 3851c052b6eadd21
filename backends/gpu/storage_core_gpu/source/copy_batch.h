// Copies pieces of equal length, in words of the type Word. `table` has the offsets of each.

typedef struct {
    i64 offset, source_offset;  // Added to those in the table.
    u32 count, first_piece;
    Divisor piece;  // The words in one.
} Plan;

KERNEL copy_batch(GLOBAL u8 *target, GLOBAL const u8 *source, GLOBAL const u8 *table,
                  const Plan plan) {
    const u32 first = GROUP * (GROUP_SIZE * WORDS_PER_THREAD) + THREAD;
    Word words[WORDS_PER_THREAD];
    i64 places[WORDS_PER_THREAD];
    UNROLLED for (u32 i = 0; i < WORDS_PER_THREAD; i++) {
        const u32 index = first + i * GROUP_SIZE;
        if (index >= plan.count) continue;
        const u32 piece = divide(index, plan.piece);
        const i64 within = (i64)(index - piece * plan.piece.length) * (i64)sizeof(Word);
        GLOBAL const u8 *entry = table + (i64)(plan.first_piece + piece) * 16;
        words[i] = READ(Word, source + (plan.source_offset + READ(i64, entry + 8) + within));
        places[i] = plan.offset + READ(i64, entry) + within;
    }
    UNROLLED for (u32 i = 0; i < WORDS_PER_THREAD; i++) {
        if (first + i * GROUP_SIZE < plan.count) WRITE(Word, target + places[i]) = words[i];
    }
}
