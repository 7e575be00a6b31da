// Reductions over each 16 consecutive threads, through workgroup memory. The whole workgroup must call them.

struct Builtins {
    @builtin(workgroup_id) id: vec3u,
}

struct Workgroup {
    id: vec3u,
}

fn workgroup_of(builtins: Builtins, thread: u32) -> Workgroup {
    return Workgroup(builtins.id);
}

var<workgroup> lane_values: array<array<vec4f, 16>, THREADS / 16u>;

fn combine(a: vec4f, b: vec4f, is_max: bool) -> vec4f {
    return select(a + b, max(a, b), is_max);
}

fn reduce_4(row: u32, first: u32, is_max: bool) -> vec4f {
    return combine(combine(lane_values[row][first], lane_values[row][first + 1u], is_max),
                   combine(lane_values[row][first + 2u], lane_values[row][first + 3u], is_max), is_max);
}

// Without a loop, since the bound that a browser adds to each keeps it from being unrolled.
fn reduce_16(thread: u32, value: vec4f, is_max: bool) -> vec4f {
    let row = thread / 16u;
    workgroupBarrier();
    lane_values[row][thread % 16u] = value;
    workgroupBarrier();
    return combine(combine(reduce_4(row, 0u, is_max), reduce_4(row, 4u, is_max), is_max),
                   combine(reduce_4(row, 8u, is_max), reduce_4(row, 12u, is_max), is_max), is_max);
}

fn sum_of_16(workgroup: Workgroup, thread: u32, value: vec4f) -> vec4f {
    return reduce_16(thread, value, false);
}

fn max_of_16(workgroup: Workgroup, thread: u32, value: vec4f) -> vec4f {
    return reduce_16(thread, value, true);
}
