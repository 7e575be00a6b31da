// Reductions over each 16 consecutive threads, by shuffles. Subgroups are runs of consecutive threads, and those
// narrower than 16 finish through workgroup memory. The whole workgroup must call these.

struct Workgroup {
    @builtin(workgroup_id) id: vec3u,
    @builtin(subgroup_size) subgroup_size: u32,
}

var<workgroup> subgroup_values: array<vec4f, THREADS / 4u>;

fn combine(a: vec4f, b: vec4f, is_max: bool) -> vec4f {
    return select(a + b, max(a, b), is_max);
}

fn reduce_16(width: u32, thread: u32, value: vec4f, is_max: bool) -> vec4f {
    var result = combine(value, subgroupShuffleXor(value, 1u), is_max);
    result = combine(result, subgroupShuffleXor(result, 2u), is_max);
    if width > 4u {
        result = combine(result, subgroupShuffleXor(result, 4u), is_max);
    }
    if width > 8u {
        return combine(result, subgroupShuffleXor(result, 8u), is_max);
    }
    workgroupBarrier();
    if thread % width == 0u {
        subgroup_values[thread / width] = result;
    }
    workgroupBarrier();
    let first = (thread & ~15u) / width;
    result = subgroup_values[first];
    for (var i = 1u; i < 16u / width; i++) {
        result = combine(result, subgroup_values[first + i], is_max);
    }
    return result;
}

fn sum_of_16(workgroup: Workgroup, thread: u32, value: vec4f) -> vec4f {
    return reduce_16(workgroup.subgroup_size, thread, value, false);
}

fn max_of_16(workgroup: Workgroup, thread: u32, value: vec4f) -> vec4f {
    return reduce_16(workgroup.subgroup_size, thread, value, true);
}
