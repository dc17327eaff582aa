// 3x3 convolution as Winograd F(4x4, 3x3) at the points 0, 1, -1, 2, -2 and infinity.
// The weight is transformed as it is needed, 64 inputs by one panel at a time, and never kept.

enum { POINTS = 36, SLICE = 64, MOST_TILES = 192, FEWEST_TILES = 66, SPECTRA_VALUES = 1 << 21 };
enum { SKEW = 16 };  // keeps the 36 planes out of each other's cache sets
enum { FILTER_PLANE = SLICE * PANEL + SKEW };

typedef struct {
    const float *x, *bias;
    float *out;
    Stored weight;
    long height, width, inputs, down, across;
    int pairs;  // each pixel is repeated 2x2, which makes the spectra zero at the point -1
} Convolution;

INLINE void transform_input(const Vector *d, int from, Vector *to, int step) {
    Vector a = d[4 * from] - 4 * d[2 * from], b = d[3 * from] - 4 * d[from];
    Vector c = d[4 * from] - d[2 * from], e = d[3 * from] - d[from];
    to[0] = 4 * (d[0] - d[2 * from]) + c;
    to[step] = a + b;
    to[2 * step] = a - b;
    to[3 * step] = c + 2 * e;
    to[4 * step] = c - 2 * e;
    to[5 * step] = d[5 * from] - d[3 * from] - 4 * e;
}

// Without its factors 1/4, -1/6, -1/6, 1/24, 1/24 and 1, which the output's transform applies.
INLINE void transform_filter(Vector g0, Vector g1, Vector g2, float *to, long step) {
    Vector even = g0 + g2, wide = g0 + 4 * g2;
    AT(to) = g0;
    AT(to + step) = even + g1;
    AT(to + 2 * step) = even - g1;
    AT(to + 3 * step) = wide + 2 * g1;
    AT(to + 4 * step) = wide - 2 * g1;
    AT(to + 5 * step) = g2;
}

INLINE void transform_output(const float *m, long from, Vector *to, int step) {
    Vector m1 = AT(m + from), m2 = AT(m + 2 * from), m3 = AT(m + 3 * from), m4 = AT(m + 4 * from);
    Vector near = (m1 + m2) * (-1.f / 6), far = m3 + m4;
    Vector near_odd = (m1 - m2) * (-1.f / 6), far_odd = m3 - m4;
    to[0] = AT(m) * .25f + near + far * (1.f / 24);
    to[step] = near_odd + far_odd * (1.f / 12);
    to[2 * step] = near + far * (1.f / 6);
    to[3 * step] = near_odd + far_odd * (1.f / 3) + AT(m + 5 * from);
}

// Spectra are [slices][POINTS][tiles][SLICE], with `plane` values to a point.
static void make_spectrum(const Convolution *c, long tile, float *spectra, long plane) {
    long image = tile / (c->down * c->across);
    long top = tile / c->across % c->down * 4 - 1, left = tile % c->across * 4 - 1;
    const float *pixels[POINTS];
    for (int i = 0; i < POINTS; i++) {
        long y = top + i / 6, x = left + i % 6;
        int inside = y >= 0 && y < c->height && x >= 0 && x < c->width;
        pixels[i] = inside ? c->x + ((image * c->height + y) * c->width + x) * c->inputs : NULL;
    }
    for (long channel = 0; channel < c->inputs; channel += LANES) {
        Vector halfway[POINTS], line[6];
        float *to = spectra + channel / SLICE * POINTS * plane + channel % SLICE;
        for (int i = 0; i < 6; i++) {
            UNROLL for (int j = 0; j < 6; j++)
                line[j] = AT(pixels[6 * i + j] ? pixels[6 * i + j] + channel : ZEROS);
            transform_input(line, 1, halfway + i, 6);
        }
        for (int j = 0; j < 6; j++) {
            transform_input(halfway + 6 * j, 1, line, 1);
            UNROLL for (int i = 0; i < 6; i++) AT(to + (6 * i + j) * plane) = line[i];
        }
    }
}

static void make_filters(const Convolution *c, long output, long input, long depth, float *filters) {
    float taps[16 * 9 * PANEL] __attribute__((aligned(64)));
    for (long first = 0; first < depth; first += 16) {
        pack(c->weight, output, 9 * (input + first), 16 * 9, taps);
        for (int k = 0; k < 16; k++) for (int lane = 0; lane < PANEL; lane += LANES) {
            const float *g = taps + 9 * k * PANEL + lane;
            Vector halfway[6][3];
            UNROLL for (int j = 0; j < 3; j++)
                transform_filter(AT(g + j * PANEL), AT(g + (3 + j) * PANEL), AT(g + (6 + j) * PANEL),
                                 (float *)&halfway[0][j], 3 * LANES);
            float *to = filters + (first + k) * PANEL + lane;
            UNROLL for (int i = 0; i < 6; i++)
                transform_filter(halfway[i][0], halfway[i][1], halfway[i][2],
                                 to + 6 * i * FILTER_PLANE, FILTER_PLANE);
        }
    }
}

static void write_tile(const Convolution *c, long tile, long output, const float *sums, long plane) {
    long image = tile / (c->down * c->across), outputs = c->weight.rows;
    long top = tile / c->across % c->down * 4, left = tile % c->across * 4;
    long rows = LEAST(4, c->height - top), columns = LEAST(4, c->width - left);
    for (long lane = 0; lane < PANEL && output + lane < outputs; lane += LANES) {
        long count = LEAST(LANES, outputs - output - lane);
        Vector halfway[4 * 6], line[4], bias = {0};
        if (c->bias && count == LANES) bias = AT(c->bias + output + lane);
        else if (c->bias) memcpy(&bias, c->bias + output + lane, count * sizeof(float));
        for (int j = 0; j < 6; j++) transform_output(sums + j * plane + lane, 6 * plane, halfway + j, 6);
        for (int i = 0; i < rows; i++) {
            transform_output((float *)(halfway + 6 * i), LANES, line, 1);
            float *to = c->out + ((image * c->height + top + i) * c->width + left) * outputs;
            for (int j = 0; j < columns; j++) {
                Vector pixel = line[j] + bias;
                if (count == LANES) AT(to + j * outputs + output + lane) = pixel;
                else memcpy(to + j * outputs + output + lane, &pixel, count * sizeof(float));
            }
        }
    }
}

static __attribute__((noinline)) void spectra_by_filter(
    const float *spectra, long depth, const float *filter, int begun, float *sums, long tiles) {
    multiply((Product){spectra, SLICE, depth, filter, begun ? sums : ZEROS, begun ? PANEL : 0,
                       sums, PANEL, spectra + 2 * ROWS * SLICE, ROWS}, tiles);
}

static void convolve_block(const Convolution *c, long first, long tiles, long output,
                           const float *spectra, long plane, float *filters) {
    float *sums = filters + POINTS * FILTER_PLANE;
    long sum_plane = tiles * PANEL + SKEW;
    for (long input = 0; input < c->inputs; input += SLICE) {
        long depth = LEAST(SLICE, c->inputs - input);
        make_filters(c, output, input, depth, filters);
        for (int point = 0; point < POINTS; point++, spectra += plane) {
            float *to = sums + point * sum_plane;
            if (!c->pairs || (point / 6 != 2 && point % 6 != 2))
                spectra_by_filter(spectra, depth, filters + point * FILTER_PLANE, input > 0, to, tiles);
            else if (!input)
                memset(to, 0, tiles * PANEL * sizeof(float));
        }
    }
    for (long t = 0; t < tiles; t++) write_tile(c, first + t, output, sums + t * PANEL, sum_plane);
}

// x and out are channels-last, and the weight is [outputs][inputs][3][3]. 16 divides `inputs`.
int convolve(long threads, const float *x, const char *values, long kind, const float *bias,
             float *out, long images, long height, long width, long inputs, long outputs, long pairs) {
    Convolution c = {x, bias, out, {values, kind, outputs, 9 * inputs}, height, width, inputs,
                     PARTS(height, 4), PARTS(width, 4), pairs};
    long tiles = images * c.down * c.across, panels = PARTS(outputs, PANEL);
    long most = MOST(FEWEST_TILES, LEAST(MOST_TILES, SPECTRA_VALUES / (POINTS * inputs)));
    long block = LEAST(tiles, even_part(tiles, most, ROWS));
    long blocks = LEAST(PARTS(2 * threads, panels), PARTS(tiles, block));  // at once
    long plane = block * SLICE + SKEW, block_values = PARTS(inputs, SLICE) * POINTS * plane;
    long own_values = POINTS * (FILTER_PLANE + block * PANEL + SKEW);
    float *spectra = allocate(blocks * block_values + threads * own_values);
    if (!spectra) return OUT_OF_MEMORY;
#pragma omp parallel num_threads(threads)
    for (long first = 0; first < tiles; first += blocks * block) {
        long count = LEAST(blocks * block, tiles - first);
        float *own = spectra + blocks * block_values + omp_get_thread_num() * own_values;
#pragma omp for schedule(dynamic, 4)
        for (long t = 0; t < count; t++)
            make_spectrum(&c, first + t, spectra + t / block * block_values + t % block * SLICE, plane);
#pragma omp for schedule(dynamic)
        for (long task = 0; task < PARTS(count, block) * panels; task++) {
            long which = task / panels;
            convolve_block(&c, first + which * block, LEAST(block, count - which * block),
                           task % panels * PANEL, spectra + which * block_values, plane, own);
        }
    }
    free(spectra);
    return DONE;
}
