// Every pointwise operation, on tensors with any strides. FORMULAS are the cases of its switch.

typedef struct { long offset, whole; float real; int kind, strides[RANK]; } Operand;
typedef struct { Operand of[4]; int sizes[RANK], rank, formula, inputs; float alpha; } Plan;

#ifdef INTEGER
#define CONSTANT_OF(operand) (operand).whole
#else
#define CONSTANT_OF(operand) (operand).real
#endif
#define TRUTH(condition) select((Values)0, (Values)1, condition)

// A work item takes RUN values along the first axis.
__kernel void elementwise(Data out, Data first, Data second, Data third, Plan plan) {
    uint runs = (plan.sizes[0] + RUN - 1) / RUN, rest = get_global_id(0) / runs;
    int start = get_global_id(0) % runs * RUN;
    long at[4];
    for (int i = 0; i < 4; i++) at[i] = plan.of[i].offset + (long)start * plan.of[i].strides[0];
    for (int axis = 1; axis < plan.rank; axis++) {
        long index = rest % plan.sizes[axis];
        rest /= plan.sizes[axis];
        for (int i = 0; i < 4; i++) at[i] += index * plan.of[i].strides[axis];
    }
    if (rest) return;

    Value alpha = plan.alpha;
    for (int count = min(RUN, plan.sizes[0] - start); count > 0; count -= 8) {
        Values inputs[4], result;
#pragma unroll 1
        for (int i = 1; i <= plan.inputs; i++) {
            Data data = i == 1 ? first : i == 2 ? second : third;
            int kind = plan.of[i].kind, step = plan.of[i].strides[0];
            if (kind == CONSTANT) {
                inputs[i] = CONSTANT_OF(plan.of[i]);
            } else if (plan.formula == GATHER && i == 1) {  // the second input has further offsets
                union { int8 all; int each[8]; } steps = {LANES * step};
                for (int lane = 0; lane < min(count, 8); lane++)
                    steps.each[lane] += ((__global long *)second)[at[2] + lane * plan.of[2].strides[0]];
                inputs[i] = load8(data, kind, at[i], steps.all, count);
            } else {
                inputs[i] = step ? load8(data, kind, at[i], LANES * step, count) : load1(data, kind, at[i]);
            }
        }
        Values a = inputs[1], b = inputs[2], c = inputs[3];
        switch (plan.formula) { FORMULAS }
        store8(out, plan.of[0].kind, at[0], LANES * plan.of[0].strides[0], count, result);
        for (int i = 0; i < 4; i++) at[i] += 8L * plan.of[i].strides[0];
    }
}
