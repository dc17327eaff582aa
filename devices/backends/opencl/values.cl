// Reads and writes tensors of any dtype. The dtype is an argument, so that one program serves all.
// Halves are only stored, never computed in, which needs no extension.

typedef __global uchar *Data;

#ifdef INTEGER
typedef long Value;
typedef long8 Values;
#else
typedef float Value;
typedef float8 Values;
#endif

#define AS(type) ((__global type *)data)
#define INLINE static inline __attribute__((always_inline))
#define LANES (int8)(0, 1, 2, 3, 4, 5, 6, 7)

static inline long load_whole(Data data, int kind, long at) {
    switch (kind) {
    case INT64: return AS(long)[at];
    case INT32: return AS(int)[at];
    case INT16: return AS(short)[at];
    case INT8: return AS(char)[at];
    default: return data[at];
    }
}

static inline Value load1(Data data, int kind, long at) {
    switch (kind) {
    case FLOAT32: return AS(float)[at];
    case FLOAT16: return vload_half(at, AS(half));
    case BFLOAT16: return as_float((uint)AS(ushort)[at] << 16);
    default: return load_whole(data, kind, at);
    }
}

static inline ushort to_bfloat16(float value) {
    uint bits = as_uint(value);
    return isnan(value) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

static inline void store1(Data data, int kind, long at, Value value) {
    switch (kind) {
    case FLOAT32: AS(float)[at] = value; break;
    case FLOAT16: vstore_half((float)value, at, AS(half)); break;
    case BFLOAT16: AS(ushort)[at] = to_bfloat16(value); break;
    case INT64: AS(long)[at] = value; break;
    case INT32: AS(int)[at] = value; break;
    case INT16: AS(short)[at] = (long)value; break;
    case BOOL: data[at] = value != 0; break;
    default: data[at] = (long)value;
    }
}

INLINE bool adjacent(int8 steps) {
    int8 wrong = steps ^ LANES;
    int4 halves = wrong.lo | wrong.hi;
    return !(halves.x | halves.y | halves.z | halves.w);
}

// Eight values, each `steps` from `at`. Only the first `count` need exist.
INLINE Values load8(Data data, int kind, long at, int8 steps, int count) {
    if (count >= 8 && adjacent(steps)) {
#ifdef INTEGER
        if (kind == UINT8) return convert_long8(vload8(0, data + at));
#else
        if (kind == FLOAT32) return vload8(0, AS(float) + at);
        if (kind == FLOAT16) return vload_half8(0, AS(half) + at);
#endif
    }
    union { int8 all; int each[8]; } places = {steps};
    union { Values all; Value each[8]; } found = {(Values)0};
#pragma unroll 1
    for (int i = 0; i < min(count, 8); i++) found.each[i] = load1(data, kind, at + places.each[i]);
    return found.all;
}

INLINE void store8(Data data, int kind, long at, int8 steps, int count, Values values) {
#ifndef INTEGER
    if (count >= 8 && adjacent(steps)) {
        if (kind == FLOAT32) { vstore8(values, 0, AS(float) + at); return; }
        if (kind == FLOAT16) { vstore_half8(values, 0, AS(half) + at); return; }
    }
#endif
    union { int8 all; int each[8]; } places = {steps};
    union { Values all; Value each[8]; } given = {values};
#pragma unroll 1
    for (int i = 0; i < min(count, 8); i++) store1(data, kind, at + places.each[i], given.each[i]);
}

#if GROUP == 1
#define WAIT_FOR_GROUP
#else
#define WAIT_FOR_GROUP barrier(CLK_LOCAL_MEM_FENCE)
#endif
