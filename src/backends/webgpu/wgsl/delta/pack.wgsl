// Brings a round's inputs into the workspace. A workgroup takes eight tokens of one key head and of the heads that read
// it, with 16 threads to a token.

struct Params {
    sizes: Sizes,
    workspace: Workspace,
    inputs: array<vec4u, 6>,
    // For each chunk: (q, k, v, its tokens) and (g, beta, d_out or NONE, 0), each where its first token begins.
    chunks: u32,
    scale: f32,
    normalises: u32,
}

const THREADS = 128u;
const TOKENS = THREADS / 16u;

@group(0) @binding(8) var<storage, read_write> workspace: array<vec4f>;

@compute @workgroup_size(THREADS)
fn main(builtins: Builtins, @builtin(local_invocation_index) thread: u32) {
    let workgroup = workgroup_of(builtins, thread);
    let s = params.sizes;
    let w = params.workspace;
    let starts = tables[params.chunks + 2u * workgroup.id.y];
    let more_starts = tables[params.chunks + 2u * workgroup.id.y + 1u];
    let key_head = workgroup.id.x / (CHUNK / TOKENS);
    let first = workgroup.id.x % (CHUNK / TOKENS) * TOKENS;
    if first >= starts.w {
        return;
    }
    let lane = thread % 16u;
    let is_real = first + thread / 16u < starts.w;
    let source = min(first + thread / 16u, starts.w - 1u);
    let token = workgroup.id.y * CHUNK + first + thread / 16u;

    var query: array<vec4f, 4>;
    var key: array<vec4f, 4>;
    var share = vec4f();
    for (var i = 0u; i < 4u; i++) {
        if is_real && 16u * i + lane < w.key_quads {
            query[i] = input_quad(Q, starts.x, source, key_head, 16u * i + lane, s.key_dim);
            key[i] = input_quad(K, starts.y, source, key_head, 16u * i + lane, s.key_dim);
        }
        share += vec4(dot(query[i], query[i]), dot(key[i], key[i]), dot(query[i], key[i]), 0.0);
    }
    let sums = sum_of_16(workgroup, thread, share);
    let factors = vec2(norm_factor(sums.x), norm_factor(sums.y));
    for (var i = 0u; i < 4u; i++) {
        if 16u * i + lane < w.key_quads {
            workspace[key_row(w.queries, key_head, token) + 16u * i + lane] = factors.x * query[i];
            workspace[key_row(w.keys, key_head, token) + 16u * i + lane] = factors.y * key[i];
        }
    }
    if lane == 0u {
        workspace[w.norms + slot_of(key_head, token)] = vec4(factors, 0.0, 0.0);
    }

    for (var head = key_head * s.group; head < (key_head + 1u) * s.group; head++) {
        for (var quad = lane; quad < w.value_quads; quad += 16u) {
            let value = input_quad(V, starts.z, source, head, quad, s.value_dim);
            workspace[value_row(w.values, head, token) + quad] = select(vec4f(), value, is_real);
            if more_starts.z != NONE {
                let d_out = params.scale * input_quad(EXTRA, more_starts.z, source, head, quad, s.value_dim);
                workspace[value_row(w.d_out, head, token) + quad] = select(vec4f(), d_out, is_real);
            }
        }
        if lane == 0u {
            let decay = decay_of(input_element(G, more_starts.x, source, head, 0u, 1u));
            let beta = input_element(BETA, more_starts.y, source, head, 0u, 1u);
            let gates = vec4(decay, beta, factors.x * factors.y * sums.z, 0.0);
            workspace[w.gates + slot_of(head, token)] = select(vec4(1.0, 0.0, 0.0, 0.0), gates, is_real);
        }
    }
}
