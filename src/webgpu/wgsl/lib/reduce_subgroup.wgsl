// Reductions over each 16 consecutive threads, by shuffles. Subgroups are runs of at least SHUFFLE_LANES (4, 8 or 16)
// consecutive threads; narrower ones than 16 finish through workgroup memory. The whole workgroup must call these.

var<workgroup> subgroup_values: array<vec4f, THREADS / SHUFFLE_LANES>;

fn combine(a: vec4f, b: vec4f, is_max: bool) -> vec4f {
    return select(a + b, max(a, b), is_max);
}

fn reduce_16(thread: u32, value: vec4f, is_max: bool) -> vec4f {
    var result = combine(value, subgroupShuffleXor(value, 1u), is_max);
    result = combine(result, subgroupShuffleXor(result, 2u), is_max);
    if SHUFFLE_LANES > 4u {
        result = combine(result, subgroupShuffleXor(result, 4u), is_max);
    }
    if SHUFFLE_LANES > 8u {
        return combine(result, subgroupShuffleXor(result, 8u), is_max);
    }
    workgroupBarrier();
    if thread % SHUFFLE_LANES == 0u {
        subgroup_values[thread / SHUFFLE_LANES] = result;
    }
    workgroupBarrier();
    let first = (thread & ~15u) / SHUFFLE_LANES;
    result = subgroup_values[first];
    for (var i = 1u; i < 16u / SHUFFLE_LANES; i++) {
        result = combine(result, subgroup_values[first + i], is_max);
    }
    return result;
}

fn sum_of_16(thread: u32, value: vec4f) -> vec4f {
    return reduce_16(thread, value, false);
}

fn max_of_16(thread: u32, value: vec4f) -> vec4f {
    return reduce_16(thread, value, true);
}
