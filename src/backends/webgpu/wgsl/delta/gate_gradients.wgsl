// The gradients of g and beta. A workgroup takes one head of one chunk, and a thread one token. That of g is summed
// back only from the end of its chunk, so rounding errors do not build up.

struct Params {
    sizes: Sizes,
    workspace: Workspace,
    // As in gradients.wgsl.
    chunks: u32,
}

@group(0) @binding(2) var<storage, read> workspace: array<vec4f>;
@group(0) @binding(3) var<storage, read_write> d_g: array<f32>;
@group(0) @binding(4) var<storage, read_write> d_beta: array<f32>;

// For each thread: its token's step, and its quad of the inner product.
var<workgroup> terms: array<vec2f, CHUNK>;

@compute @workgroup_size(CHUNK)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) thread: u32) {
    let w = params.workspace;
    let head = workgroup.x;
    let chunk = workgroup.y;
    let count = tables[params.chunks + 2u * chunk].w;
    let own = workspace[w.d_gates + slot_of(head, chunk * CHUNK + min(thread, count - 1u))];
    let end = total(workspace[end_row(chunk, head) + min(thread, w.key_quads - 1u)]);
    terms[thread] = vec2(own.x, end);
    workgroupBarrier();
    if thread >= count {
        return;
    }

    var sum = 0.0;
    for (var quad = 0u; quad < w.key_quads; quad++) {
        sum += terms[quad].y;
    }
    for (var token = count; token > thread; token--) {
        sum += terms[token - 1u].x;
    }
    let at = tables[params.chunks + 2u * chunk + 1u].xy + thread * params.sizes.heads + head;
    d_g[at.x] = sum;
    d_beta[at.y] = own.y;
}
