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
var<workgroup> lane_results: array<array<f32, 4>, THREADS / 16u>;

fn combine(a: vec4f, b: vec4f, is_max: bool) -> vec4f {
    return select(a + b, max(a, b), is_max);
}

fn four_lanes(row: u32, first: u32, component: u32) -> vec4f {
    return vec4(lane_values[row][first][component], lane_values[row][first + 1u][component],
                lane_values[row][first + 2u][component], lane_values[row][first + 3u][component]);
}

// Four threads take a component each. If each read all 16 vectors, those would take 64 registers.
fn reduce_16(thread: u32, value: vec4f, is_max: bool) -> vec4f {
    let row = thread / 16u;
    let lane = thread % 16u;
    lane_values[row][lane] = value;
    workgroupBarrier();
    if lane < 4u {
        let four = combine(combine(four_lanes(row, 0u, lane), four_lanes(row, 4u, lane), is_max),
                           combine(four_lanes(row, 8u, lane), four_lanes(row, 12u, lane), is_max), is_max);
        let two = combine(four, four.zwxy, is_max);
        lane_results[row][lane] = combine(two, two.yxwz, is_max).x;
    }
    workgroupBarrier();
    return vec4(lane_results[row][0], lane_results[row][1], lane_results[row][2], lane_results[row][3]);
}

fn sum_of_16(workgroup: Workgroup, thread: u32, value: vec4f) -> vec4f {
    return reduce_16(thread, value, false);
}

fn max_of_16(workgroup: Workgroup, thread: u32, value: vec4f) -> vec4f {
    return reduce_16(thread, value, true);
}
