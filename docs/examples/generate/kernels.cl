// The arithmetic of a Llama model, written to be read: one work-item for each result, no tiling.
// Weights stay in bfloat16, and all else is float32. The second axis of each grid is the token.
// The build defines HEADS, KV_HEADS, HEAD_SIZE, PAGE_SIZE, ROPE_THETA and NORM_EPSILON.

// A tensor arrives as two arguments, its buffer and its byte offset.
#define TENSOR(type, name) global type *name, long name##_offset
#define ROW(name, index, width) (name + name##_offset / sizeof(*name) + (index) * (width))

#define ITEM get_global_id(0)
#define ITEMS get_global_size(0)
#define TOKEN get_global_id(1)

// A token's row of `qkv` is its queries, keys and values. Its row of the cache is the last two.
#define KV_WIDTH (2 * KV_HEADS * HEAD_SIZE)
#define QKV_WIDTH (HEADS * HEAD_SIZE + KV_WIDTH)

typedef ushort bfloat16;  // The upper half of a float32.

float dot_row(global const float *x, global const bfloat16 *weights, long width) {
    float8 sums = 0;
    for (long i = 0; i < width / 8; i++)
        sums += vload8(i, x) * as_float8(convert_uint8(vload8(i, weights)) << 16);
    return dot(sums.lo + sums.hi, (float4)1);
}

// y = x @ weight.T
kernel void linear(TENSOR(float, x), TENSOR(bfloat16, weight), TENSOR(float, y), long width) {
    ROW(y, TOKEN, ITEMS)[ITEM] = dot_row(ROW(x, TOKEN, width), ROW(weight, ITEM, width), width);
}

// qkv = x @ concatenate([q, k, v]).T
kernel void project(TENSOR(float, x), TENSOR(bfloat16, q), TENSOR(bfloat16, k), TENSOR(bfloat16, v),
                    TENSOR(float, qkv), long width) {
    const long key = ITEM - HEADS * HEAD_SIZE, value = key - KV_WIDTH / 2;
    global const bfloat16 *weights =
        key < 0 ? ROW(q, ITEM, width) : value < 0 ? ROW(k, key, width) : ROW(v, value, width);
    ROW(qkv, TOKEN, ITEMS)[ITEM] = dot_row(ROW(x, TOKEN, width), weights, width);
}

// y += x @ weight.T
kernel void add_linear(TENSOR(float, x), TENSOR(bfloat16, weight), TENSOR(float, y), long width) {
    ROW(y, TOKEN, ITEMS)[ITEM] += dot_row(ROW(x, TOKEN, width), ROW(weight, ITEM, width), width);
}

// y = silu(x @ gate.T) * (x @ up.T)
kernel void swiglu(TENSOR(float, x), TENSOR(bfloat16, gate), TENSOR(bfloat16, up),
                   TENSOR(float, y), long width) {
    float gated = dot_row(ROW(x, TOKEN, width), ROW(gate, ITEM, width), width);
    float raised = dot_row(ROW(x, TOKEN, width), ROW(up, ITEM, width), width);
    ROW(y, TOKEN, ITEMS)[ITEM] = gated / (1 + exp(-gated)) * raised;
}

// y = x / rms(x) * weight, with one work-item for a token.
kernel void rms_norm(TENSOR(float, x), TENSOR(bfloat16, weight), TENSOR(float, y), long width) {
    global const float *row = ROW(x, TOKEN, width);
    float squares = 0;
    for (long i = 0; i < width; i++)
        squares += row[i] * row[i];
    float scale = rsqrt(squares / width + (float)NORM_EPSILON);
    for (long i = 0; i < width; i++)
        ROW(y, TOKEN, width)[i] = row[i] * scale * as_float((uint)ROW(weight, 0, width)[i] << 16);
}

// Rotates the queries and keys by their position, in place, with one work-item for a pair.
kernel void rope(TENSOR(float, qkv), long first_position) {
    const int pairs = HEAD_SIZE / 2, pair = ITEM % pairs;
    global float *head = ROW(qkv, TOKEN, QKV_WIDTH) + ITEM / pairs * HEAD_SIZE;
    float angle = (first_position + TOKEN) / pow((float)ROPE_THETA, (float)pair / pairs);
    float a = head[pair], b = head[pair + pairs];
    head[pair] = a * cos(angle) - b * sin(angle);
    head[pair + pairs] = b * cos(angle) + a * sin(angle);
}

// Causal attention over the paged cache, with one work-item for a head and a running softmax.
kernel void attend(TENSOR(float, qkv), TENSOR(float, cache), TENSOR(int, page_table),
                   TENSOR(float, y), long first_position) {
    global const float *query = ROW(qkv, TOKEN, QKV_WIDTH) + ITEM * HEAD_SIZE;
    const int kv_head = ITEM / (HEADS / KV_HEADS);
    float highest = -INFINITY, total = 0, mix[HEAD_SIZE] = {0};

    for (long position = 0; position <= first_position + TOKEN; position++) {
        long slot = *ROW(page_table, position / PAGE_SIZE, 1) * PAGE_SIZE + position % PAGE_SIZE;
        global const float *key = ROW(cache, slot, KV_WIDTH) + kv_head * HEAD_SIZE;
        global const float *value = key + KV_WIDTH / 2;

        float score = 0;
        for (int i = 0; i < HEAD_SIZE / 4; i++)
            score += dot(vload4(i, query), vload4(i, key));
        score *= rsqrt((float)HEAD_SIZE);

        float fade = exp(fmin(highest - score, 0)), share = exp(fmin(score - highest, 0));
        highest = fmax(highest, score);
        total = total * fade + share;
        for (int i = 0; i < HEAD_SIZE; i++)
            mix[i] = mix[i] * fade + value[i] * share;
    }
    for (int i = 0; i < HEAD_SIZE; i++)
        ROW(y, TOKEN, HEADS * HEAD_SIZE)[ITEM * HEAD_SIZE + i] = mix[i] / total;
}
