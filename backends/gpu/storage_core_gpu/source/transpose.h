// Copies between views that run along different axes: the target along x, and the source along y.
// A group reads a tile along y into shared memory, and writes it along x.
//
// A Word holds PACK elements. With more than one, a cell of the tile is a square of PACK by PACK
// elements that one thread transposes in its registers, so that a warp still moves 128 bytes at once.

#define TILE 32

typedef struct {
    Offsets first;
    Offsets x_stride, y_stride;  // From one element to the next.
    Divisor x_tiles, y_tiles;
    u32 x_cells, y_cells;
    u32 ndim, padding;  // The other axes.
    Axis axes[AXES];
} Plan;

KERNEL transpose(GLOBAL u8 *target, GLOBAL const u8 *source, const Plan plan) {
    // A Slot is at least as wide as a bank, and a row has one to spare. So the slots of a column lie
    // in different banks, like those of a row.
    SHARED Slot tile[PACK][TILE][TILE + 1];

    const u32 row = divide(GROUP, plan.x_tiles);
    u32 rest = divide(row, plan.y_tiles);
    const u32 x0 = (GROUP - row * plan.x_tiles.length) * TILE;
    const u32 y0 = (row - rest * plan.y_tiles.length) * TILE;
    Offsets at = plan.first;
    LOCATE(at, rest, plan)

    UNROLLED for (u32 i = 0; i < TILE * TILE / GROUP_SIZE; i++) {
        const u32 x = (i * GROUP_SIZE + THREAD) / TILE, y = (i * GROUP_SIZE + THREAD) % TILE;
        if (x0 + x >= plan.x_cells || y0 + y >= plan.y_cells) continue;
        const i64 cell = at.source + PACK * ((x0 + x) * plan.x_stride.source +
                                             (y0 + y) * plan.y_stride.source);
#if PACK == 1
        tile[0][x][y] = READ(Word, source + cell);
#else
        u32 words[PACK];
        UNROLLED for (u32 k = 0; k < PACK; k++)
            words[k] = READ(u32, source + (cell + k * plan.x_stride.source));
        UNROLLED for (u32 j = 0; j < PACK; j++) {
            const u32 bits = 32 / PACK;
            u32 word = 0;
            UNROLLED for (u32 k = 0; k < PACK; k++)
                word |= (words[k] >> j * bits & ((1u << bits) - 1)) << k * bits;
            tile[j][x][y] = word;
        }
#endif
    }
    BARRIER();
    UNROLLED for (u32 i = 0; i < TILE * TILE / GROUP_SIZE; i++) {
        const u32 y = (i * GROUP_SIZE + THREAD) / TILE, x = (i * GROUP_SIZE + THREAD) % TILE;
        if (x0 + x >= plan.x_cells || y0 + y >= plan.y_cells) continue;
        const i64 cell = at.target + PACK * ((x0 + x) * plan.x_stride.target +
                                             (y0 + y) * plan.y_stride.target);
        UNROLLED for (u32 j = 0; j < PACK; j++)
            WRITE(Word, target + (cell + j * plan.y_stride.target)) = tile[j][x][y];
    }
}
