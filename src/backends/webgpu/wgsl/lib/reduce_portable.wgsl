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

var<workgroup> lane_values: array<vec4f, THREADS>;

fn share(thread: u32, value: vec4f) -> u32 {
    workgroupBarrier();
    lane_values[thread] = value;
    workgroupBarrier();
    return thread & ~15u;
}

fn sum_of_16(workgroup: Workgroup, thread: u32, value: vec4f) -> vec4f {
    let first = share(thread, value);
    var sum = lane_values[first];
    for (var i = 1u; i < 16u; i++) {
        sum += lane_values[first + i];
    }
    return sum;
}

fn max_of_16(workgroup: Workgroup, thread: u32, value: vec4f) -> vec4f {
    let first = share(thread, value);
    var top = lane_values[first];
    for (var i = 1u; i < 16u; i++) {
        top = max(top, lane_values[first + i]);
    }
    return top;
}
