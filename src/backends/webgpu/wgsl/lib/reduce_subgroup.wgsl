// Reductions over each 16 consecutive threads, by shuffles as far as those reach and then through workgroup memory.
// The whole workgroup must call these.

struct Builtins {
    @builtin(workgroup_id) id: vec3u,
    @builtin(subgroup_size) subgroup_size: u32,
}

struct Workgroup {
    id: vec3u,
    // Shuffles join so many consecutive threads: 1, 4, 8 or 16.
    width: u32,
}

var<workgroup> strays: atomic<u32>;
var<workgroup> has_strays: bool;
// NVIDIA's compiler keeps it though no code reaches it, and then a workgroup fewer fits a multiprocessor.
var<workgroup> subgroup_values: array<vec4f, select(THREADS, 1u, HAS_WARPS)>;

// WGSL does not say which threads share a subgroup, in which order, or that it is full. So each thread looks at whom
// its shuffles reach, and unless all of them find their neighbours, the workgroup uses none. NVIDIA does say, and
// there the look would add a tenth to a step of decode at 32k tokens.
fn workgroup_of(builtins: Builtins, thread: u32) -> Workgroup {
    if HAS_WARPS {
        return Workgroup(builtins.id, 16u);
    }
    let width = min(builtins.subgroup_size, 16u);
    var faults = subgroupAdd(1u) ^ builtins.subgroup_size;
    faults |= subgroupShuffleXor(thread, 1u) ^ thread ^ 1u;
    faults |= subgroupShuffleXor(thread, 2u) ^ thread ^ 2u;
    if width > 4u {
        faults |= subgroupShuffleXor(thread, 4u) ^ thread ^ 4u;
    }
    if width > 8u {
        faults |= subgroupShuffleXor(thread, 8u) ^ thread ^ 8u;
    }
    if thread == 0u {
        atomicStore(&strays, 0u);  // wgpu-native does not clear workgroup memory.
    }
    workgroupBarrier();
    if faults != 0u {
        atomicStore(&strays, 1u);
    }
    workgroupBarrier();
    if thread == 0u {
        has_strays = atomicLoad(&strays) != 0u;
    }
    return Workgroup(builtins.id, select(width, 1u, workgroupUniformLoad(&has_strays)));
}

fn combine(a: vec4f, b: vec4f, is_max: bool) -> vec4f {
    return select(a + b, max(a, b), is_max);
}

fn reduce_4(value: vec4f, is_max: bool) -> vec4f {
    let pair = combine(value, subgroupShuffleXor(value, 1u), is_max);
    return combine(pair, subgroupShuffleXor(pair, 2u), is_max);
}

fn reduce_16(width: u32, thread: u32, value: vec4f, is_max: bool) -> vec4f {
    var result = value;
    if width == 16u {
        result = reduce_4(result, is_max);
        result = combine(result, subgroupShuffleXor(result, 4u), is_max);
        return combine(result, subgroupShuffleXor(result, 8u), is_max);
    }
    if width >= 4u {
        result = reduce_4(result, is_max);
    }
    workgroupBarrier();
    subgroup_values[thread] = result;
    workgroupBarrier();
    let first = thread & ~15u;
    let stride = min(width, 4u);
    result = subgroup_values[first];
    for (var i = stride; i < 16u; i += stride) {
        result = combine(result, subgroup_values[first + i], is_max);
    }
    return result;
}

fn sum_of_16(workgroup: Workgroup, thread: u32, value: vec4f) -> vec4f {
    return reduce_16(workgroup.width, thread, value, false);
}

fn max_of_16(workgroup: Workgroup, thread: u32, value: vec4f) -> vec4f {
    return reduce_16(workgroup.width, thread, value, true);
}
