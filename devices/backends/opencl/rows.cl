// Operations along the rows of a contiguous matrix. A work group takes one row.

static inline float combine(float a, float b, bool largest) {
    return largest ? (a < b || isnan(b) ? b : a) : a + b;
}

// Unless it is inlined, PoCL lets work groups that run at once share one `shared`.
INLINE float across_group(float8 lanes, bool largest, __local float *shared) {
    union { float8 all; float each[8]; } given = {lanes};
    float own = given.each[0];
    for (int i = 1; i < 8; i++) own = combine(own, given.each[i], largest);
    int id = get_local_id(0);
    WAIT_FOR_GROUP;
    shared[id] = own;
    for (int reach = GROUP / 2; reach; reach /= 2) {
        WAIT_FOR_GROUP;
        if (id < reach) shared[id] = combine(shared[id], shared[id + reach], largest);
    }
    WAIT_FOR_GROUP;
    return shared[0];
}

#define EACH for (int i = 8 * get_local_id(0); i < length; i += 8 * GROUP)
#define READ load8(in, in_kind, start + i, LANES, length - i)
#define WRITE(values) store8(out, out_kind, row * length + i, LANES, length - i, values)
#define OR_PAST_THE_END(values, filler) select((float8)(filler), values, LANES < length - i)

__kernel void rows(Data out, int out_kind, Data in, int in_kind, long offset, int length,
                   int operation, float parameter) {
    __local float shared[GROUP];
    long row = get_group_id(0), start = offset + row * length;
    bool largest = operation == LARGEST || operation == SOFTMAX;

    // Sums carry their rounding error along (Kahan), as a row may hold a whole image.
    float8 total = largest ? -INFINITY : 0, lost = 0;
    EACH {
        float8 x = OR_PAST_THE_END(READ, largest ? -INFINITY : 0), next = total + (x - lost);
        lost = select((float8)0, (next - total) - (x - lost), fabs(next) < INFINITY);
        total = largest ? select(total, x, (total < x) | (x != x)) : next;
    }
    float first = across_group(total, largest, shared);
    bool reduces = operation == SUM || operation == LARGEST;
    if (reduces && !get_local_id(0)) store1(out, out_kind, row, first * parameter);

    float center = largest ? first : first / length;
    total = lost = 0;
    if (!reduces) EACH {
        float8 x = READ - center;
        x = largest ? exp(x) : x * x;
        if (largest) WRITE(x);
        x = OR_PAST_THE_END(x, 0) - lost;
        float8 next = total + x;
        lost = (next - total) - x;
        total = next;
    }
    float second = across_group(total, false, shared);
    float scale = largest ? 1 / second : rsqrt(second / length + parameter);
    if (!reduces) EACH {
        float8 x = largest ? load8(out, out_kind, row * length + i, LANES, length - i) : READ - center;
        WRITE(x * scale);
    }
}
