// out[z, m, n] = alpha * sum over k of left[z, m, k] * right[z, n, k], plus addend[z, m, n].
//
// Each operand comes with a table of offsets for each of its axes, so matrices with any strides and
// the windows of a convolution are all read in place. A work group brings a BM x BK and a BN x BK
// tile into local memory, and each of its items keeps TM x TN sums in registers.

#define TN (8 * VN)
#define TILES ((BM / TM) * (BN / TN) / GROUP)
#define PADDED(size) (((size) + 15) / 16 * 16)
#define OPERAND(name) Data name, __global const int *name##_table, long name##_at, int name##_kind

// Eight values of a row, from a table's eight offsets.
INLINE float8 fetch(Data data, int kind, long at, __global const int *offsets) {
    at += offsets[0];
    if (kind == Q4_0 || kind == Q8_0) {  // an fp16 scale and 32 levels to a block
        Data block = data + at / 32 * (kind == Q4_0 ? 18 : 34);
        float scale = vload_half(0, (__global half *)block);
        if (kind == Q8_0) return convert_float8(vload8(at / 8 & 3, (__global char *)block + 2)) * scale;
        int8 levels = convert_int8(vload8(at / 8 & 1, block + 2)) >> (int)(at & 16) / 4 & 15;
        return convert_float8(levels - 8) * scale;
    }
    return load8(data, kind, at, vload8(0, offsets) - offsets[0], 8);
}

__kernel void product(OPERAND(out), OPERAND(left), OPERAND(right), OPERAND(addend),
                      int M, int N, int K, int right_runs_along_k, float alpha) {
    __local float8 lefts[BM][BK / 8 + 1];
    __local float8 rights[BN / TN][BK][VN];
    float8 sums[TILES][TM][VN];

    int id = get_local_id(0), across_all = (N + BN - 1) / BN, down_all = (M + BM - 1) / BM;
    int group = get_group_id(0), z = group / (across_all * down_all);
    int m0 = group / across_all % down_all * BM, n0 = group % across_all * BN;
    int down = (min(BM, M - m0) + TM - 1) / TM, across = (min(BN, N - n0) + TN - 1) / TN;
    __global const int *left_k = left_table + PADDED(M), *right_k = right_table + PADDED(N);
    left_at += left_k[PADDED(K) + z];
    right_at += right_k[PADDED(K) + z];

    for (int k0 = 0; k0 < K; k0 += BK) {
        int depth = min(BK, K - k0);
        WAIT_FOR_GROUP;
        for (int i = id; i < down * TM * (BK / 8); i += GROUP) {
            int m = i / (BK / 8), k = i % (BK / 8) * 8;
            long row = left_at + left_table[min(m0 + m, M - 1)];
            if (k < depth) lefts[m][k / 8] = fetch(left, left_kind, row, left_k + k0 + k);
        }
        if (right_runs_along_k) {
            for (int i = id; i < across * TN * (BK / 8); i += GROUP) {
                int n = i / (BK / 8), k = i % (BK / 8) * 8;
                if (k >= depth) continue;
                float8 v = fetch(right, right_kind, right_at + right_table[n0 + n], right_k + k0 + k);
                __local float *to = (__local float *)rights[n / TN][k] + n % TN;
                to[0 * TN] = v.s0, to[1 * TN] = v.s1, to[2 * TN] = v.s2, to[3 * TN] = v.s3;
                to[4 * TN] = v.s4, to[5 * TN] = v.s5, to[6 * TN] = v.s6, to[7 * TN] = v.s7;
            }
        } else {
            for (int i = id; i < depth * (BN / 8); i += GROUP) {
                int k = i / (BN / 8), n = i % (BN / 8) * 8;
                if (n >= across * TN) continue;
                long row = right_at + right_k[k0 + k];
                rights[n / TN][k][n / 8 % VN] = fetch(right, right_kind, row, right_table + n0 + n);
            }
        }
        WAIT_FOR_GROUP;

        for (int tile = 0; tile < TILES && tile * GROUP + id < down * across; tile++) {
            int row = (tile * GROUP + id) % down * TM, column = (tile * GROUP + id) / down;
            float8 held[TM][VN];
#pragma unroll
            for (int i = 0; i < TM * VN; i++) held[i / VN][i % VN] = k0 ? sums[tile][i / VN][i % VN] : 0;
            for (int k = 0; k < depth; k++) {
#pragma unroll
                for (int i = 0; i < TM * VN; i++)
                    held[i / VN][i % VN] += ((__local float *)lefts[row + i / VN])[k] * rights[column][k][i % VN];
            }
#pragma unroll
            for (int i = 0; i < TM * VN; i++) sums[tile][i / VN][i % VN] = held[i / VN][i % VN];
        }
    }

    __global const int *out_n = out_table + PADDED(M), *addend_n = addend_table + PADDED(M);
    for (int tile = 0; tile < TILES && tile * GROUP + id < down * across; tile++) {
        int row = m0 + (tile * GROUP + id) % down * TM, column = n0 + (tile * GROUP + id) / down * TN;
#pragma unroll 1
        for (int i = 0; i < TM * VN; i++) {
            int m = row + i / VN, n = column + i % VN * 8;
            if (m >= M || n >= N) continue;
            float8 result = alpha * sums[tile][i / VN][i % VN];
            if (addend_kind != CONSTANT) {
                long at = addend_at + addend_n[PADDED(N) + z] + addend_table[m];
                result += fetch(addend, addend_kind, at, addend_n + n);
            }
            long at = out_at + out_n[PADDED(N) + z] + out_table[m] + out_n[n];
            store8(out, out_kind, at, vload8(0, out_n + n) - out_n[n], N - n, result);
        }
    }
}
