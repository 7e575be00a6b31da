// Reads memory as fast as the GPU can. A workgroup sums one stretch, with four loads of each thread in flight.

alias Params = u32;

@group(0) @binding(2) var<storage, read> words: array<vec4u>;
@group(0) @binding(3) var<storage, read_write> sum: atomic<u32>;

const THREADS = 256u;
const VECTORS = WORKGROUP_BYTES / 16u;

var<workgroup> workgroup_sum: atomic<u32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) thread: u32) {
    if thread == 0u {
        atomicStore(&workgroup_sum, 0u);
    }
    workgroupBarrier();
    var sums = vec4u();
    for (var step = 0u; step < VECTORS; step += 4u * THREADS) {
        let i = workgroup.x * VECTORS + step + thread;
        sums += words[i] + words[i + THREADS] + words[i + 2u * THREADS] + words[i + 3u * THREADS];
    }
    atomicAdd(&workgroup_sum, sums.x + sums.y + sums.z + sums.w);
    workgroupBarrier();
    if thread == 0u {
        atomicAdd(&sum, atomicLoad(&workgroup_sum));
    }
}
